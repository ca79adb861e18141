import re

import pytest

import jitsparse as js
from jitsparse._calls import CALLS
from jitsparse._cli import main
from tests.support import DATA, needs_data, needs_posix, run, run_code


def accuracy(printed):
    return float(re.search(r"accuracy: ([\d.]+)", printed)[1])


@needs_data
@pytest.mark.parametrize(
    ("name", "least"), [("agaricus.train.svm", 0.99), ("pbmc68k_reduced_oldformat.h5ad", 0.6)]
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_demo_learns_and_times_both_loaders(name, least, tmp_path):
    for module in "sklearn", "anndata":
        pytest.importorskip(module)
    path = DATA / name
    if path.suffix == ".h5ad":
        path = tmp_path / "a.npz"
        js.convert(DATA / name, path, fields=["X", "obs/*"], packed=True)
    printed = run("-m", "examples.demo", path)
    assert accuracy(printed) >= least
    assert printed.count("batches a second") == 2


@needs_data
@pytest.mark.slow
def test_hashed_text_learns_banking77():
    pytest.importorskip("sklearn")
    files = DATA / "banking77" / "train.csv", DATA / "banking77" / "test.csv"
    assert accuracy(run("examples/text_classification.py", *files)) >= 0.86


@needs_data
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_cell_types_are_predicted_for_a_file_with_other_genes(tmp_path):
    anndata = pytest.importorskip("anndata")
    cells = anndata.read_h5ad(DATA / "pbmc_two_batches.h5ad")
    new, known = (cells[cells.obs["batch"] == name] for name in cells.obs["batch"].cat.categories)
    paths = [tmp_path / f"{name}.h5ad" for name in ("a", "b", "new", "out")]
    for part, path in zip(
        (known[::2, 20:], known[1::2, -20::-1], new[:, ::-1]), paths, strict=False
    ):
        part.copy().write_h5ad(path)
    printed = run(
        "examples/single_cell.py", *paths[:2], "--labels=cell_type", "--query", *paths[2:]
    )
    predicted = anndata.read_h5ad(paths[-1]).obs["predicted"].astype(str)
    agree = predicted[new.obs_names] == new.obs["cell_type"].astype(str)
    assert accuracy(printed) == round(agree.mean(), 3) >= 0.83


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--attention"]], ids=str)
def test_both_graph_layers_learn_cora(options):
    assert accuracy(run("examples/graph.py", DATA / "cora", *options)) >= 0.76


@needs_data
@pytest.mark.slow
def test_tags_are_learned_from_bibtex():
    pytest.importorskip("sklearn")
    printed = run("examples/multi_label.py", DATA / "bibtex.txt")
    assert float(re.search(r"at 1: ([\d.]+)", printed)[1]) >= 0.48
    assert float(re.search(r"at 5: ([\d.]+)", printed)[1]) >= 0.2


@needs_data
@pytest.mark.slow
def test_the_vae_reaches_the_likelihood_of_its_dense_twin():
    pytest.importorskip("anndata")
    printed = run("examples/vae.py", DATA / "pbmc_two_batches.h5ad", "--batch=batch", "--epochs=4")
    ours, theirs = map(float, re.findall(r"log-likelihood (-[\d.]+)", printed))
    assert -800 < ours == pytest.approx(theirs, rel=0.005)
    assert printed.count("cells a second") == 2


@pytest.mark.slow
def test_the_recommender_beats_popularity():
    printed = run("examples/recommender.py")
    model, neighbours, popularity = map(float, re.findall(r": ([\d.]+)", printed))
    assert model > 1.5 * popularity > 0
    assert neighbours > popularity


@needs_data
@pytest.mark.slow
def test_the_nearest_text_tells_the_intent():
    pytest.importorskip("sklearn")
    pytest.importorskip("sparse_dot_topn")
    assert accuracy(run("examples/retrieval.py", DATA / "banking77")) >= 0.7


@pytest.mark.slow
def test_a_string_field_is_tokenized_once_a_batch():
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("google-bert/bert-base-cased", "tokenizer.json")
    except OSError as error:
        pytest.skip(f"cannot download the tokenizer: {error}")
    assert "[CLS] Hello [SEP] [PAD]" in run("examples/tokenizer.py")


def test_the_info_command_prints_what_show_config_does(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"threading layer +(omp|tbb|workqueue)", printed)
    js.show_config()
    assert capsys.readouterr().out == printed


@pytest.mark.slow
@needs_posix  # the kernels that read ahead run nowhere else
def test_warmup_caches_every_kernel_that_a_job_and_the_check_need():
    code = """
        import gc
        from jitsparse._check import CALLS, run_group
        from jitsparse._cli import main
        from jitsparse._runtime.cpu import _Kernel
        for name in CALLS:
            run_group(name)
        for kernel in (item for item in gc.get_objects() if issubclass(type(item), _Kernel)):
            if not kernel.builds and kernel.__name__ != "_find_faulty_row":  # it serves errors
                print("missed", kernel.__module__, kernel.__name__)
        print("warm")
        X = scipy.sparse.random_array((5000, 3000), density=0.1, format="csr", rng=0)
        dataset, genes = js.SparseDataset(X, np.arange(5000)), torch.randperm(3000)[:500]
        for layer in js.SparseLinear(500, 33), js.SparseEmbeddingBag(500, 33):
            optimizer = js.SparseAdam(layer.parameters())
            options = {"shuffle": True, "layout": "matrix", "dtype": torch.float32}
            loader = js.SparseLoader(dataset, 1024, **options)
            for x, _ in loader:
                optimizer.zero_grad()
                layer(x[:, genes] / x.sum(1)[:, None]).sum().backward()
                optimizer.step()
        x.to_padded(99, order="value")
        js.unique(torch.randint(1000, (10**6,)), return_inverse=True)
        js.combinations(torch.arange(20), 10)
        assert main(["check"]) == 0
    """
    progress = run("-m", "jitsparse", "warmup", timeout=1200)
    assert len(re.findall(r"\[ ?\d+/\d+\] compiled", progress)) == len(CALLS)
    loading, working = run_code(code, timeout=1200, NUMBA_DEBUG_CACHE="1").split("\nwarm\n")
    assert "data loaded" in loading
    assert re.findall("(?:missed|data saved) .*", loading) == []
    assert re.findall("data (?:saved|loaded).*", working) == []  # it needed no other build
