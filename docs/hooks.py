"""MkDocs hooks that make one site of the README, the manual, the examples and the docstrings."""

import importlib
import inspect
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
EXAMPLES = {f"examples/{path.stem}.md": path for path in sorted(ROOT.glob("examples/*.py"))}
MODULES = ["splitstep", "splitstep.torch", "splitstep.rpc", "splitstep.testing"]


class Examples(griffe.Extension):
    """Shows a docstring's example as code, which Griffe does only under the plural heading."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("Example:\n", "Examples:\n")


def on_config(config):
    """Take the navigation from the README's table of pages, in which a row in bold begins a group."""
    groups = {}
    for group, title, page in re.findall(
        r"^\| (?:\*\*(.+)\*\*|\[(.+?)\]\(docs/(.+?)\))", README.read_text(), re.M
    ):
        if group:
            pages = groups[group] = []
        else:
            pages.append({title: page})
    groups["Examples"] = [{path.name: page} for page, path in EXAMPLES.items()]
    groups["API reference"] = [{module: f"api/{module}.md"} for module in MODULES]
    config.nav = [{"Home": "index.md"}, *({group: pages} for group, pages in groups.items())]


def on_files(files, config):
    pages = {"index.md": README.read_text().replace("](docs/", "](")}
    pages |= {
        page: f"# {path.name}\n\n````python\n{path.read_text()}````\n" for page, path in EXAMPLES.items()
    }
    pages |= {f"api/{module}.md": _reference(module) for module in MODULES}
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)


def _reference(module):
    """Return a page that mkdocstrings fills with the docs of a module's public functions and classes."""
    public = importlib.import_module(module)
    names = [f"{module}.{name}" for name in public.__all__ if not inspect.ismodule(getattr(public, name))]
    names += ["splitstep._cluster.job.Job"] * (module == "splitstep")  # What `job()` returns.
    return "\n\n".join([f"# {module}", *(f"::: {name}" for name in names)])
