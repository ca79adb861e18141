"""One rank of the jobs in test_distributed.py. It writes down the rows of each epoch's batches."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import jitsparse as js
from tests.nn.test_layers import batch, models, torch_adams


def numbered(n):
    return js.SparseDataset(scipy.sparse.csr_array(np.ones((n, 2), np.float32)), np.arange(n))


def epochs(loader):
    return [[y.tolist() for _, y in loader] for _ in range(2)]


def plain():
    yield "large", epochs(js.SparseLoader(numbered(50_000), 1024, shuffle=True, distributed=True))
    for name, options in {"shuffle": {}, "blocks": {"block_size": 4}}.items():
        yield (
            name,
            epochs(js.SparseLoader(numbered(96), 8, shuffle=True, distributed=True, **options)),
        )
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        spy = mock.Mock(wraps=dist.broadcast_object_list)
        with mock.patch.object(dist, "broadcast_object_list", spy):
            yield (
                "as if on NCCL",
                epochs(js.SparseLoader(numbered(96), 8, shuffle=True, distributed=True)),
            )
        assert spy.call_args.kwargs["group"] is not None  # the seed needs no current GPU
    yield "groups", epochs(grouped(distributed=True))
    weights = np.arange(96) % 2
    yield "weights", epochs(js.SparseLoader(numbered(96), 8, weights=weights, distributed=True))


def grouped(**options):
    return js.SparseLoader(
        numbered(96), 8, shuffle=True, groups=np.arange(96) % 3, layout="csr", **options
    )


def with_sparse_gradients():
    """Train on this rank's batches under DDP, and by torch alone on those of both ranks."""
    ours, theirs = models()
    parallel = DistributedDataParallel(ours)
    optimizer = js.SparseAdam(ours.parameters(), 0.1)
    references = torch_adams(theirs)
    for step in range(20):
        ours.zero_grad()
        theirs.zero_grad()
        parallel(batch(step + 100 * dist.get_rank())).square().sum().backward()
        (sum(theirs(batch(step + 100 * rank)).square().sum() for rank in range(2)) / 2).backward()
        for stepper in optimizer, *references:
            stepper.step()
    yield "error", (ours[0].weight - theirs[0].weight).abs().max().item()


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    for distributed in False, True:
        loader = js.SparseLoader(
            numbered(96), 8, shuffle=True, layout="csr", distributed=distributed
        )
        next(iter(loader))  # a look at the data must not leave the ranks with different seeds
        prepared = accelerator.prepare(loader)
        yield f"accelerate {distributed}", epochs(prepared)
        assert next(iter(prepared))[0].layout is torch.sparse_csr
    yield "groups", epochs(accelerator.prepare(grouped(drop_last=True)))
    with pytest.raises(ValueError, match="drop_last=True"):
        epochs(accelerator.prepare(grouped()))


def with_seedable_sampler():
    from accelerate import Accelerator, DataLoaderConfiguration

    configuration = DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    seen = [[], []]

    def make():
        return accelerator.prepare(js.SparseLoader(numbered(96), 8, shuffle=True))

    loader = make()
    for epoch in range(2):
        for _, y in loader:
            seen[epoch].append(y.tolist())
            torch.rand(1)
            if len(seen[epoch]) == 2:
                accelerator.save_state(Path(sys.argv[1], str(epoch)))
    yield "unbroken", seen

    resumed = []
    for epoch in range(2):
        torch.manual_seed(99)
        loader = make()
        accelerator.load_state(Path(sys.argv[1], str(epoch)))
        if epoch:
            loader.set_epoch(epoch)
        resumed.append([y.tolist() for _, y in accelerator.skip_first_batches(loader, 2)])
    yield "resumed", resumed


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, make_loader):
            super().__init__()
            self.layer = js.SparseLinear(2, 1)
            self.seen = [[], []]
            self.make_loader = make_loader

        def train_dataloader(self):
            return self.make_loader()

        def training_step(self, batch, _):
            assert batch[0].layout is torch.sparse_csr
            self.seen[self.current_epoch].append(batch[1].tolist())
            return self.layer(batch[0]).sum()

        def predict_step(self, batch):
            return batch[1].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    for distributed in False, True:

        def make_loader(distributed=distributed):
            return js.SparseLoader(
                numbered(96), 8, shuffle=True, layout="csr", block_size=2, distributed=distributed
            )

        for in_hook in False, True:
            trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, **quiet)
            model = Model(make_loader)
            trainer.fit(model, None if in_hook else make_loader())
            yield f"lightning {distributed} {in_hook}", model.seen
        ordered = js.SparseLoader(numbered(96), 8, distributed=distributed)
        yield f"predict {distributed}", [trainer.predict(model, ordered)]
    for in_hook in False, True:
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, **quiet)
        model = Model(grouped)
        trainer.fit(model, None if in_hook else grouped())
        yield f"groups {in_hook}", model.seen
    yield "groups predict", [trainer.predict(model, grouped())]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    seen = {}
    for name in sys.argv[2:]:
        torch.manual_seed(dist.get_rank())
        seen[name] = dict(globals()[name]())
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
