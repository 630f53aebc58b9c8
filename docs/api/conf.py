"""Sphinx's settings for the API reference, which `make docs` builds from the docstrings."""

import precise

project = "precise"
release = precise.__version__

extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
autodoc_default_options = {"members": True, "exclude-members": "cls_to_become"}
autodoc_inherit_docstrings = False  # Or each module would repeat what torch says of `forward`.
napoleon_use_ivar = True
html_show_copyright = False
