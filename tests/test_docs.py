import doctest
import re
import runpy
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

import jitsparse as js
from tests.support import ROOT

PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
CODE = {
    name: "\n".join(blocks)
    for name, path in PAGES.items()
    if (blocks := re.findall(r"(?s)```python\n(.*?)```", path.read_text("utf-8")))
}
PUBLIC = {name: getattr(js, name) for name in js.__all__ if name != "losses"}
PUBLIC |= {f"losses.{name}": getattr(js.losses, name) for name in js.losses.__all__}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def marked(page):
    return pytest.param(page, marks=[pytest.mark.scverse] if page == "scverse.md" else [])


@pytest.mark.parametrize("page", [marked(page) for page in CODE])
@pytest.mark.slow
def test_the_code_on_each_page_runs(page):
    for module in "sklearn", "anndata", "pandas", "matplotlib", "scanpy", "scvi":
        if re.search(rf"import .*\b{module}\b", CODE[page]):
            pytest.importorskip(module)
    if ".svm" in CODE[page]:
        pytest.importorskip("sklearn")
    Path("page.py").write_text(CODE[page], "utf-8")
    assert runpy.run_path("page.py")
    if page.startswith("tutorial"):
        assert runpy.run_path("page.py")  # now among the files that it wrote
        (plot,) = Path().glob("*.png")
        assert f"]({plot.name})" in PAGES[page].read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
def test_the_served_model_compiles_ahead():
    Path("page.py").write_text(CODE["serving.md"], "utf-8")
    page = runpy.run_path("page.py")
    package = torch._inductor.aoti_compile_and_package(page["program"], package_path="model.pt2")
    compiled = torch._inductor.aoti_load_package(package)
    torch.testing.assert_close(compiled(page["row"][[0, 0]])[:1], page["scores"])


@pytest.mark.parametrize("name", PUBLIC)
def test_each_docstring_has_examples_that_hold(name):
    needs = {"load": "sklearn", "from_anndata": "anndata", "SparseDataset": "anndata"}
    if name in needs:
        pytest.importorskip(needs[name])
    names = {"js": js, "np": np, "scipy": scipy, "torch": torch, "Path": Path}
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, module=False, globs=names):
        runner.run(test)
    assert runner.failures == 0
    assert runner.tries > 0


def test_the_list_of_names_has_every_public_one():
    listed = re.findall(r"`([\w.]+)`", PAGES["api.md"].read_text("utf-8"))
    assert set(PUBLIC) <= set(listed)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)[#)]", PAGES[page].read_text("utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert js.__version__ in (project["version"], "unknown")
