"""Measure the memory and the throughput of batch runs, and the time to plan one.

    python -m benchmarks.batch [memory] [workers] [planning] [--scale 0.1]

Runs are whole `patchimp run` commands in processes of their own. Linux only. The stores are written
under TMPDIR, which needs 25 GB free at full scale.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import numpy as np

import patchimp as pi
from benchmarks.timing import import_everything, print_header, print_row, run_cases, timed

# Runs a job, and reports its peak memory and the bytes that it read from the store.
MEASURED = """
import json, os, sys
from patchimp._cli import main

store, read = sys.argv[1], []
sys.addaudithook(
    lambda event, given: event == "open" and str(given[0]).startswith(store)
    and os.path.isfile(given[0]) and read.append(os.path.getsize(given[0]))
)
main(sys.argv[2:], standalone_mode=False)
[peak] = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(json.dumps({"peak": int(peak) * 1024, "read": sum(read)}))
"""
MODELS = """
def centre():
    return lambda x: x[:, 0, 7, 7] + 0.5 * x[:, 1, 7, 7]

def network():
    from benchmarks import architectures as nets
    return nets.built(nets.TwoWindows, nets.DESIGNS["mid"])
"""


def write_job(folder, name, load, models=1, inputs="[15]", settings=""):
    (folder / "models.py").write_text(MODELS)
    sections = [
        f'[models.m{number}]\nload = "models.py:{load}"\ninputs = {{ parts = {inputs} }}\n'
        for number in range(models)
    ]
    path = folder / f"{name}.toml"
    path.write_text(f'data = "store.zarr"\nout = "{name}.zarr"\n{settings}\n' + "".join(sections))
    return path


def write_store(folder, points, channels, window):
    chunks = (max(1, (16 << 20) // (4 * channels * window**2)), -1, -1, -1)
    patches = da.random.default_rng(0).random(
        (points, channels, window, window), "f4", chunks=chunks
    )
    target = np.random.default_rng(0).random(points)
    pi.save_store(pi.from_arrays(patches, target=target), folder / "store.zarr")
    return sum(file.stat().st_size for file in (folder / "store.zarr").rglob("*") if file.is_file())


def command(*arguments):
    run = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return run.stdout


def memory(scale):
    """Two models, five draws and every feature, on a store of 10 GB and on a tenth of it."""
    print_header("store (GB)", "points", "time (s)", "peak memory (GB)", "bytes read / store")
    channels, window = 20, 15
    for size in (scale, 10 * scale):
        points = round(size * 1e9 / (4 * channels * window**2))
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            on_disk = write_store(folder, points, channels, window)
            job = write_job(folder, "job", "centre", models=2)
            start = time.perf_counter()
            output = command("-c", MEASURED, folder / "store.zarr", "run", job)
            seconds, used = time.perf_counter() - start, json.loads(output.splitlines()[-1])
        shares = f"{used['peak'] / 1e9:.2f}", f"{used['read'] / on_disk:.2f}"
        print_row(f"{size:g}", f"{points:,}", f"{seconds:.1f}", *shares)


def workers(scale):
    """The `mid` network on 20,000 points: one run on two workers, or half each on one core."""
    points = round(20_000 * scale)
    one_core = "import dask, os, sys; os.sched_setaffinity(0, [int(sys.argv[1])]);"
    one_core += "dask.config.set(scheduler='synchronous'); from patchimp._cli import main;"
    one_core += "main(sys.argv[2:])"
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as threads:
        folder = Path(name)
        write_store(folder, points, 60, 9)

        def job(name, rows):
            return write_job(folder, name, "network", 1, "[3, 9]", f"rows = {list(rows)}")

        halves = [job(f"half{n}", range(n * points // 2, (n + 1) * points // 2)) for n in (0, 1)]
        apart, _ = timed(
            lambda: list(
                threads.map(lambda n: command("-c", one_core, n, "run", halves[n]), (0, 1))
            )
        )
        print_header("run", "time (s)", "throughput")
        print_row("two independent single-core runs", f"{apart:.1f}", "100%")
        for label, options in (("two workers", ["--workers", 2]), ("two threads", [])):
            whole = job(label[4:], range(points))
            seconds, _ = timed(lambda: command("-m", "patchimp", "run", whole, *options))  # noqa: B023
            print_row(label, f"{seconds:.1f}", f"{apart / seconds:.0%}")


def planning(scale):
    """From the call to a lazy result, for 174 channels of 15 x 15 cells in blocks of 100 points."""
    import_everything()
    print_header("points", "time (s)", "tasks")
    for points in (round(100_000 * scale), round(1_000_000 * scale)):
        random = np.random.default_rng(0)
        patches = da.ones((points, 174, 15, 15), "f4", chunks=(107, -1, -1, -1)) * 0.5
        x, y = random.random((2, points)) * np.sqrt(points)
        store = pi.from_arrays(patches, target=random.random(points), x=x, y=y)
        seconds, lazy = timed(
            lambda store=store: pi.permutation_importance(
                lambda batch: batch[:, 0, 7, 7], store, within=10, compute=False
            )
        )
        tasks = len(lazy["importance"].data.dask)
        print_row(f"{points:,}", f"{seconds:.1f}", f"{tasks:,}")


if __name__ == "__main__":
    run_cases(__doc__, [memory, workers, planning])
