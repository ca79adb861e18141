"""The settings of `make docs`."""

import importlib.metadata

project, release = "jitsparse", importlib.metadata.version("jitsparse")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order, autodoc_typehints, autodoc_inherit_docstrings = "bysource", "none", False
napoleon_custom_sections = [("Attributes", "params_style")]
