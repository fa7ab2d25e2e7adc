"""Run pages of the manual, and save their pictures from their own code.

Usage: python docs/draw.py [PAGE.md ...]      (by default, every page that has such a picture)

A link such as ``![A ranking](figures/ranking.png)`` right under a ``python`` block gets the last
figure that is open after the block. Several links there get the last few, in order.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
PICTURE = r"!\[[^\]]*\]\(((?:docs/)?figures/[\w-]+\.png)\)"
_BLOCK = re.compile(rf"{FENCE.pattern}((?:\s*{PICTURE})*)", FENCE.flags)
_DPI = 110


def script_of(page, draw=False):
    """Return a page's examples as one script.

    A block with a title is a file, `console` holds commands, and the Python shares one scope.
    """
    lines = ["import subprocess, pathlib, runpy"]
    for language, title, text, links, _ in _BLOCK.findall(page.read_text()):
        if title:
            lines.append(f"pathlib.Path({title!r}).write_text({text!r})")
        elif language == "python":
            lines.append(text)
            if paths := [str(page.parent / link) for link in re.findall(PICTURE, links)]:
                lines.append(f"runpy.run_path({__file__!r})['take']({paths!r}, {draw})")
        elif language == "console":
            commands = re.findall(r"^\$ (.+)", text.replace("\\\n", ""), re.MULTILINE)
            calls = [[sys.executable, "-m", *shlex.split(command)] for command in commands]
            lines += [f"subprocess.run({call!r}, check=True)" for call in calls]
    return "\n".join(lines)


def run(page, folder, draw=False):
    # With -c, as in a notebook, the workers of a local cluster do not import the script again.
    command = [sys.executable, "-c", script_of(page, draw)]
    environment = os.environ | {"MPLBACKEND": "Agg"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def take(paths, draw):
    """Check that each picture has its figure and, to `draw`, save it with a small palette."""
    from matplotlib import pyplot
    from PIL import Image

    numbers = pyplot.get_fignums()[-len(paths) :]
    assert len(numbers) == len(paths), f"The code leaves too few figures for {paths}."
    for number, path in zip(numbers, paths, strict=True) if draw else ():
        content = io.BytesIO()
        pyplot.figure(number).savefig(content, dpi=_DPI, bbox_inches="tight")
        picture = Image.open(content).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        picture.save(path, optimize=True)
    pyplot.close("all")


if __name__ == "__main__":
    named = [Path(name).resolve() for name in sys.argv[1:]]
    for page in named or [page for page in PAGES if re.search(PICTURE, page.read_text())]:
        with tempfile.TemporaryDirectory() as folder:
            done = run(page, folder, draw=True)
        print(f"== {page.name}\n{done.stdout}{done.stderr}", flush=True)
        if done.returncode:
            sys.exit(done.returncode)
