"""The manual's code runs, and its links lead somewhere."""

import re
import sys

import pytest

from tests.jobs import ROOT, start_command
from tests.libraries import import_nnx
from tests.rpc.cluster import free_port

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    """A page's Python blocks are one script."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL))


# `tests/train/test_keras.py` and `tests/torch_trainer/test_jobs.py` run those pages, and check more.
SCRIPTS = [page for page in PAGES if code_of(page) and page.name not in ("keras.md", "pytorch-models.md")]


@pytest.mark.parametrize("page", SCRIPTS, ids=lambda page: page.name)
@pytest.mark.processes
def test_the_code_runs(page, tmp_path):
    if "import nnx" in code_of(page):
        import_nnx()
    (script := tmp_path / "page.py").write_text(code_of(page))
    environ = {"HOME": str(tmp_path), "MASTER_PORT": str(free_port())}
    with start_command([sys.executable, script], cwd=tmp_path, env=environ) as running:
        result = running.finish()
    assert result.code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
