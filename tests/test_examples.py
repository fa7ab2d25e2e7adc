"""Run every example in the README and the docs, and the notebooks."""

import os
import re
import sys
from pathlib import Path

import pytest

import patchimp as pi
from docs.draw import FENCE, PAGES, ROOT, script_of
from tests.warm_python import WarmPython

RUNNABLE = [page for page in PAGES if re.search("^```(python|console)", page.read_text(), re.M)]
RUNNABLE.remove(ROOT / "docs/r.md")  # it needs R, and test_r.py runs it


@pytest.fixture(scope="session")
def warm_python():
    python = WarmPython()
    yield python
    python.close()


def test_a_script_that_fails_is_reported_and_leaves_nothing_to_the_next(warm_python, tmp_path):
    status, printed = warm_python.run("import numpy; numpy.left_over = 1; 1 / 0", tmp_path)
    assert status == 1
    assert "ZeroDivisionError" in printed
    script = "import numpy; print(hasattr(numpy, 'left_over'))"
    assert warm_python.run(script, tmp_path) == (0, "False\n")


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, warm_python, tmp_path):
    status, printed = warm_python.run(script_of(page), tmp_path)
    assert status == 0, printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_site_s_menu_lists_every_page():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(page.name for page in PAGES if page.name != "README.md")


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: patchimp\.(.+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = {*pi.__all__, *(f"datasets.{name}" for name in pi.datasets.__all__)}
    assert sorted(listed) == sorted(public - {"datasets", "__version__"})


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs(path, tmp_path, request, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    if "vindum" in path.name:
        monkeypatch.setenv("PATCHIMP_VINDUM", str(request.getfixturevalue("real_data") / "vindum"))
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("image/png" in data for data in shown)
