"""Build the site with Zensical, and fail on any broken link.

Usage: python docs/build.py [FOLDER]      (by default, site)

The pages are written for GitHub, where some lie outside docs/. So the site is built from a copy in
which they all stand side by side.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOT_FOR_READERS = ("*.py", "*.jinja", "__pycache__")


def copy_pages(project):
    """Copy the configuration, the theme's code and every page into the folder of a new project."""
    shutil.copy(ROOT / "mkdocs.yml", project)
    shutil.copytree(ROOT / "docs/theme", project / "theme")
    pages = project / "docs"
    shutil.copytree(ROOT / "docs", pages, ignore=shutil.ignore_patterns(*NOT_FOR_READERS))
    shutil.copytree(ROOT / "notebooks", pages / "notebooks")
    for name in ("CHANGELOG.md", "CONTRIBUTING.md"):
        shutil.copy(ROOT / name, pages)
    for page in pages.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        page.write_text(re.sub(r"\]\((\.\./|docs/)", "](", text), encoding="utf-8")


if __name__ == "__main__":
    site = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "site"
    with tempfile.TemporaryDirectory() as scratch:
        copy_pages(Path(scratch))
        status = subprocess.call(
            [sys.executable, "-m", "zensical", "build", "--strict"], cwd=scratch
        )
        if status:
            sys.exit(status)
        shutil.copytree(Path(scratch, "site"), site, dirs_exist_ok=True)
