"""The site: ``sphinx-build -W -c docs . .site/html``, from the project's root.

The root is the source folder, so that links between the pages, the notebooks and the zoo are the
same on a git host. For that reason too the pages hold no directives: the navigation is read from
the links of index.md, and the reference is written from each package's ``__all__``.
"""

import inspect
import logging
import re
import shutil
from importlib import import_module
from pathlib import Path

import typer
from typer.cli import get_docs_for_click

import bayes_transfer as bt
from bayes_transfer.cli import app as command_line

DOCS = Path(__file__).parent
REFERENCE = DOCS / "reference"
# The theme's highlighter would otherwise have every library log at the level INFO.
logging.basicConfig(level=logging.WARNING, force=True)

project = html_title = "bayes-transfer"
release = bt.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "docs/**", "models/**", "notebooks/*.ipynb"]
exclude_patterns = [".*"]

myst_heading_anchors = 3
nb_execution_mode = "off"  # The tests run the notebooks.
nb_output_stderr = "remove"

default_role = "py:obj"
add_module_names = False
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False
strip_signature_backslash = True  # Keeps the last character of names such as classes_.
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False


def reference_pages(name):
    """The page of a package's public names, then those of its public subpackages."""
    package = import_module(name)
    members = {member: getattr(package, member) for member in package.__all__}
    title = name.replace("bayes_transfer.", "bt.")
    page = f"{title}\n{'=' * len(title)}\n\n.. automodule:: {name}\n"
    for member, value in members.items():
        if inspect.isclass(value):
            page += (
                f"\n.. autoclass:: {member}\n   :members:\n   :undoc-members:\n"
                "   :inherited-members: BaseEstimator, BaseException\n"
            )
            # An estimator's parameters are described in its docstring, and not again as attributes.
            if parameters := getattr(value, "_get_param_names", list)():
                page += f"   :exclude-members: {', '.join(parameters)}\n"
        elif callable(value):
            page += f"\n.. autofunction:: {member}\n"
        elif not inspect.ismodule(value):
            keys = ", ".join(f"``{key!r}``" for key in value)
            page += f"\n.. py:data:: {member}\n\n   Holds {keys}.\n"
    yield f"{name}.rst", page
    for value in filter(inspect.ismodule, members.values()):
        yield from reference_pages(value.__name__)


def commands_page():
    group = typer.main.get_command(command_line)
    text = get_docs_for_click(
        obj=group, ctx=typer.Context(group), name="bayes-transfer", title="The command line"
    )
    # Drop the list of commands, which is cut short, and keep a bare --flag from being a dash.
    text = re.sub(r"\*\*Commands\*\*:.*?(?=^## )", "", text, flags=re.S | re.M)
    text = re.sub(r"`[^`\n]*`|(--[a-z][a-z-]*)", lambda m: f"`{m[1]}`" if m[1] else m[0], text)
    return text.replace("```console", "```text").replace("## `bayes-transfer ", "## `")


def write_reference(app):
    shutil.rmtree(REFERENCE, ignore_errors=True)
    REFERENCE.mkdir()
    for name, text in [*reference_pages("bayes_transfer"), ("commands.md", commands_page())]:
        (REFERENCE / name).write_text(text, "utf-8")


def toctree(entries, *options):
    return "\n".join(["\n```{toctree}", *options, *entries, "```\n"])


def add_navigation(app, docname, source):
    if docname == root_doc:
        for section in source[0].split("\n## ")[1:]:
            links = re.findall(r"\[([^]]+)\]\(([^)#]+)\)", section)
            entries = [f"{text} <{target}>" for text, target in links]
            source[0] += toctree(entries, ":hidden:", f":caption: {section.splitlines()[0]}")
    elif docname == "docs/api":
        source[0] += toctree(["reference/*"], ":glob:", ":maxdepth: 2")
    elif docname == "models/README":
        source[0] += toctree(["*/README"], ":glob:", ":hidden:")


def skip_metadata_routing(app, what, name, member, skip, options):
    """scikit-learn adds a long-winded ``set_fit_request`` and its like to every estimator."""
    return True if re.fullmatch(r"set_\w+_request|get_metadata_routing", name) else None


def shorten_inherited(app, what, name, member, options, lines):
    """scikit-learn's own docstrings refer to pages of its manual."""
    if (getattr(member, "__module__", None) or "").startswith("sklearn."):
        lines[:] = ["As in scikit-learn.", ""]


def write_front_door(app, exception):
    page = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
    (app.outdir / "index.html").write_text(page, "utf-8")


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_metadata_routing)
    app.connect("autodoc-process-docstring", shorten_inherited)
    app.connect("build-finished", write_front_door)
