import importlib.util
import itertools
import json
import re
import socket
import sys

import numpy as np
import pytest
import torch

import jitsparse as js
from tests.support import DATA, needs_data, random_csr, run


def torchrun(*arguments):
    if sys.platform == "win32":
        pytest.skip("needs POSIX: torchrun asks for libuv, which torch's Windows builds lack")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return run("-m", "torch.distributed.run", *options, *arguments, GLOO_SOCKET_IFNAME=loopback)


JOBS = {
    "plain": "torch",
    "with_sparse_gradients": "torch",
    "with_lightning": "lightning",
    "with_accelerate": "accelerate",
    "with_seedable_sampler": "accelerate",
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Run all jobs in one launch. Return a function that gives one job's cases, for both ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    names = [name for name, package in JOBS.items() if importlib.util.find_spec(package)]
    torchrun("-m", "tests.loader.ranks", folder, *names)
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))

    def cases(name):
        pytest.importorskip(JOBS[name])
        return {case: (first[name][case], second[name][case]) for case in first[name]}

    return cases


def check_sharded_once(case, ranks, n_rows=96, n_batches=6):
    for ours, theirs in zip(*ranks, strict=True):
        assert len(ours) == len(theirs) == n_batches, case
        assert sorted(np.concatenate(ours + theirs)) == list(range(n_rows)), case
        if case.startswith("groups"):
            assert all(len({row % 3 for row in batch}) == 1 for batch in ours + theirs)
    assert len(ranks[0]) == 1 or ranks[0][0] != ranks[0][1], case


def test_ranks_get_equal_and_disjoint_shares(job):
    cases = job("plain")
    check_sharded_once("large", cases.pop("large"), 50_000, 25)
    first, second = np.array(cases.pop("weights"))
    assert first.shape == second.shape == (2, 6, 8)
    assert (first % 2).all()
    assert (first != second).any()
    for case, ranks in cases.items():
        check_sharded_once(case, ranks)
    assert (np.diff(np.reshape(cases["blocks"], (-1, 4))) == 1).all()


@pytest.mark.parametrize(("framework", "count"), [("accelerate", 3), ("lightning", 9)])
def test_frameworks_shard_once(framework, count, job):
    cases = job(f"with_{framework}")
    assert len(cases) == count
    for case, ranks in cases.items():
        check_sharded_once(case, ranks)
        if case.startswith("lightning"):  # block_size survives the rebuilding
            assert (np.diff(np.reshape(ranks, (-1, 2))) == 1).all(), case


def test_accelerates_seedable_sampler_shards_once_and_resumes(job):
    cases = job("with_seedable_sampler")
    check_sharded_once("seedable", cases["unbroken"])
    for epochs, resumed in zip(cases["unbroken"], cases["resumed"], strict=True):
        assert resumed == [epochs[0][2:], epochs[1][2:]]


def test_ddp_averages_row_sparse_gradients(job):
    assert max(job("with_sparse_gradients")["error"]) < 1e-9


@pytest.mark.slow
def test_ddp_resumed_mid_epoch_ends_with_the_unbroken_weights(tmp_path):
    X = random_csr(0, 2000)
    js.save(
        js.SparseDataset(X, X[:, [0]].toarray()[:, 0].astype(bool).astype(int)), tmp_path / "x.npz"
    )

    def train(name, steps):
        torchrun("examples/distributed_training.py", tmp_path / "x.npz", tmp_path / name, steps)
        return torch.load(tmp_path / name)["model"]["weight"]

    unbroken, early = train("unbroken", "--steps=11"), train("broken", "--steps=6")
    assert not torch.equal(early, unbroken)
    assert torch.equal(train("broken", "--steps=11"), unbroken)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [4, 6])
def test_lightning_resumes_the_loader(stop, tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = js.SparseLinear(60, 1)
            self.seen = []

        def training_step(self, batch, _):
            self.seen.append(batch[1].tolist())
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(**options):
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=stop)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, callbacks=saver)
        loader = js.SparseLoader(js.SparseDataset(random_csr(0), range(40)), 16, shuffle=True)
        model = Model()
        trainer.fit(model, loader, **options)
        return model.seen

    unbroken = fit()
    assert fit(ckpt_path=tmp_path / f"step={stop}.ckpt") == unbroken[stop:]


@pytest.mark.parametrize("stop", [5, 8])
def test_fabric_resumes_though_it_counts_epochs_from_zero(stop):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")

    def make():
        loader = js.SparseLoader(js.SparseDataset(range(16)), 4, shuffle=True)
        wrapped = fabric.setup_dataloaders(loader)
        return loader, (y.tolist() for _ in itertools.count() for (y,) in wrapped)

    (loader, unbroken), (other, resumed) = make(), make()
    list(itertools.islice(unbroken, stop))
    other.load_state_dict(loader.state_dict())
    assert list(itertools.islice(resumed, 9)) == list(itertools.islice(unbroken, 9))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_hook", [False, True])
@pytest.mark.parametrize("options", [{}, {"weights": range(40), "block_size": 2, "buffer_size": 8}])
def test_lightning_overfits_one_batch(options, in_hook):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = js.SparseLinear(60, 1)
            self.seen = []

        def train_dataloader(self):
            dataset = js.SparseDataset(random_csr(0), range(40))
            return js.SparseLoader(dataset, 4, shuffle=True, layout="csr", **options)

        def training_step(self, batch, _):
            self.seen.append((batch[0].layout, batch[1].tolist()))
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, overfit_batches=1, **quiet)
    trainer.fit(model, None if in_hook else model.train_dataloader())
    assert model.seen == [(torch.sparse_csr, [0, 1, 2, 3])] * 2


@needs_data
def test_two_ranks_go_from_sparks_parquet_to_saved_predictions(tmp_path):
    output = torchrun("-m", "examples.spark_to_predictions", DATA / "spark_banking77", tmp_path)
    accuracy = re.search(r"accuracy (\S+)", output)[1]
    assert float(accuracy) >= 0.87
