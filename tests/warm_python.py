"""Run scripts as `python -c` would, without importing the same libraries again for each.

One interpreter imports the libraries and then forks for each script. So a script still has a
process to itself, and still imports patchimp for itself.
"""

import gc
import json
import os
import subprocess
import sys
import types
from importlib import import_module
from pathlib import Path

# None of these changes what a script can do, as rioxarray would by adding its accessor.
LIBRARIES = [
    "dask.array",
    "matplotlib.pyplot",
    "pyproj",
    "rasterio",
    "scipy.stats",
    "sklearn.ensemble",
    "xarray",
    "zarr",
]


class WarmPython:
    """An interpreter that forks for each script. Only on Linux is that safe after such imports."""

    def __init__(self):
        self.server = None
        if sys.platform == "linux":
            command = [sys.executable, "-P", __file__]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.server = subprocess.Popen(command, text=True, **pipes)

    def run(self, script, folder):
        """Run a script in a folder, and return its exit status and all that it printed."""
        log = folder / "printed.log"
        if self.server is None:
            with log.open("w") as file:
                command = [sys.executable, "-c", script]
                status = subprocess.call(command, cwd=folder, stdout=file, stderr=file)
        else:
            print(json.dumps([script, str(folder), str(log)]), file=self.server.stdin, flush=True)
            status = int(self.server.stdout.readline())
        return status, log.read_text(errors="replace")

    def close(self):
        if self.server is not None:
            self.server.communicate()


def serve():
    """Fork for each request on the standard input, and answer with the child's exit status."""
    gc.disable()
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    gc.enable()
    for request in sys.stdin:
        child = os.fork()
        if child == 0:
            run_as_main(*json.loads(request))
            return
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)


def run_as_main(script, folder, log):
    os.chdir(folder)
    with Path(log).open("w") as file, Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.path.insert(0, "")
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(script, vars(main))
    gc.freeze()  # or Python would search all its objects again on the way out


if __name__ == "__main__":
    serve()
