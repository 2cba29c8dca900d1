"""Settings for Sphinx, which `make docs` runs."""

from importlib import metadata

project = "pipeline"
release = metadata.version("rl-pipeline")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_default_options = {
    "members": True,
    "show-inheritance": True,
    "special-members": "__getitem__",
}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
