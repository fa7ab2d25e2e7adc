"""Install patchimp into a virtual environment, and run the demo, tests, linters or docs.

Usage: python bootstrap.py demo|test|lint|docs [arguments for the demo, pytest or the site's folder]

It needs only Python. The environment is .venv, or the folder in PATCHIMP_VENV.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
FOLDER = Path(os.environ.get("PATCHIMP_VENV", ROOT / ".venv")).resolve()
PROGRAMS = FOLDER / ("Scripts" if os.name == "nt" else "bin")

# What each task installs, and the commands that it then runs.
TASKS = {
    "demo": (".", ["patchimp demo"]),
    "test": (".[dev]", ["pytest --numprocesses 2 --dist loadgroup"]),
    "lint": (".[dev]", ["ruff check", "ruff format --check", "mypy", "lint-imports"]),
    "docs": (".[docs]", ["python docs/build.py"]),
}


def run(program, *arguments):
    environment = os.environ | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile PyTorch anew
    status = subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT, env=environment)
    if status:
        sys.exit(status)


def main(task=None, *arguments):
    if task not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("patchimp needs Python 3.11 or later.")
    requirement, commands = TASKS[task]
    print(f"Installing {requirement} into {FOLDER}", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(FOLDER, with_pip=True)
    run("python", "-m", "pip", "install", "--quiet", "--no-compile", "--editable", requirement)
    for command in commands:
        run(*command.split(), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
