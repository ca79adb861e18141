"""What holds of the package as a whole: its imports, and the types that users see."""

import ast
import graphlib
import inspect
import re

import pytest

import jitsparse as js
from tests.support import ROOT

TYPED_SCRIPT = ROOT / "tests" / "typed_script.py"


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def imported_names(node):
    """Yield the dotted names that a syntax tree imports, except for type checkers."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_names(child)


def import_graph():
    """Return, for each module of the package, the modules of the package that it imports."""
    paths = {module_name(path): path for path in (ROOT / "jitsparse").rglob("*.py")}
    graph = {}
    for module, path in paths.items():
        names = imported_names(ast.parse(path.read_text("utf-8")))
        modules = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] = (modules & paths.keys()) - {module}
    return graph


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph()
    order = list(graphlib.TopologicalSorter(graph).static_order())  # which raises at a circle
    assert len(order) == len(graph)


def test_no_folder_imports_one_that_lies_above_it():
    levels = ["_compat", "_runtime", "_ops", "_csr", "_nn", "_data", "_loader", "_io", "_pickling"]

    def level_of(module):
        folder = f"{module}.".split(".")[1]
        return levels.index(folder) if folder in levels else len(levels)

    upward = [
        (module, imported)
        for module, imports in import_graph().items()
        for imported in imports
        if level_of(module) < level_of(imported)
    ]
    assert upward == [("jitsparse._pickling.old_names", "jitsparse._config")]


def test_only_compat_imports_the_internals_of_numba_or_torch():
    internal = re.compile(r"numba\.(?!extending|types|int|uint|float)\w+\.|torch\.(\w+\.)*_")
    for path in (ROOT / "jitsparse").rglob("*.py"):
        if path.parent.name != "_compat":
            names = imported_names(ast.parse(path.read_text("utf-8")))
            assert list(filter(internal.match, names)) == [], path


@pytest.mark.parametrize("name", sorted(set(js.__all__) - {"losses"}))
def test_the_source_of_each_public_name_can_be_shown(name):
    assert name in inspect.getsource(getattr(js, name))


@pytest.mark.slow
def test_mypy_rejects_the_mistakes_in_a_users_script_and_nothing_else(monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    lines = TYPED_SCRIPT.read_text("utf-8").splitlines()
    mistakes = {number for number, line in enumerate(lines, 1) if line.endswith("# mistake")}

    report, _, _ = api.run([str(TYPED_SCRIPT)])

    rejected = {int(number) for number in re.findall(r"typed_script\.py:(\d+): error", report)}
    assert mistakes
    assert rejected == mistakes, report
