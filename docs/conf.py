"""The settings of `make docs`."""

import inspect
import logging
import pkgutil
import re
import shutil
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

import jitsparse

project = "jitsparse"
release = jitsparse.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.intersphinx", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
default_role = "code"
myst_heading_anchors = 3

autodoc_default_options = {
    "members": True,
    "inherited-members": "Module, Optimizer, DataLoader, Dataset, Generic",
}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_param = False  # or a description that several parameters share is repeated for each
napoleon_custom_sections = [("Attributes", "params_style")]

intersphinx_mapping = {
    "torch": ("https://docs.pytorch.org/docs/stable/", None),
    "scipy": ("https://docs.scipy.org/doc/scipy/", None),
}
intersphinx_timeout = 5

#: The full name of what the manual calls by a short one.
FULL_NAMES = {name: f"jitsparse.{name}" for name in jitsparse.__all__}
FULL_NAMES |= {name: f"jitsparse.losses.{name}" for name in jitsparse.losses.__all__}
FULL_NAMES |= {
    "DataLoader": "torch.utils.data.DataLoader",
    "csr_array": "scipy.sparse.csr_array",
    "svds": "scipy.sparse.linalg.svds",
}
FULL_PREFIXES = {"js": "jitsparse", "losses": "jitsparse.losses", "nn": "torch.nn"}
FULL_PREFIXES |= {name: name for name in ("jitsparse", "torch", "scipy")}


def full_name(code):
    """Return the full name of what a piece of code is or calls, or None."""
    name = code.partition("(")[0]
    prefix, _, rest = name.partition(".")
    if rest and prefix in FULL_PREFIXES:
        return f"{FULL_PREFIXES[prefix]}.{rest}"
    return FULL_NAMES.get(name)


def link_names(app, document):
    """Link names in backticks to their reference. One that has none stays as it is."""
    for code in list(document.findall(nodes.literal)):
        target = full_name(code.astext())
        is_linked = isinstance(code.parent, (nodes.title, nodes.reference, addnodes.pending_xref))
        if target and not is_linked:
            options = {"refdomain": "py", "reftype": "obj", "reftarget": target}
            code.replace_self(addnodes.pending_xref("", code.deepcopy(), **options))


def write_reference(app):
    """Write a page into docs/reference for each row of the table of names in api.md."""
    folder = Path(app.srcdir, "reference")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    text = Path(app.srcdir, "api.md").read_text("utf-8")
    rows = re.findall(r"^\| ([A-Z][^|]*) \| (`[^|]*`) \| \[", text, re.MULTILINE)
    for number, (title, cell) in enumerate(rows):
        names = re.findall(r"`([^_`][\w.]*)`", cell)
        directives = "\n\n".join(map(autodoc_directive, names))
        page = f"# {title}\n\n```{{eval-rst}}\n{directives}\n```\n"
        first_word = title.split()[0].lower()
        Path(folder, f"{number:02}-{first_word}.md").write_text(page, "utf-8")


def autodoc_directive(name):
    is_class = inspect.isclass(pkgutil.resolve_name(f"jitsparse:{name}"))
    return f".. {'autoclass' if is_class else 'autofunction'}:: jitsparse.{name}"


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("doctree-read", link_names)
    # Without the network, other projects' names are not linked, and that is no fault.
    logging.getLogger("sphinx.sphinx.ext.intersphinx").setLevel(logging.ERROR)
