import subprocess
import sys

import pytest

import patchimp as pi
from tests.engine.support import NET, ROOT, wait_until
from tests.reference import field


@pytest.fixture
def job(tmp_path):
    """A job file whose model is slow enough to interrupt, and logs the rows of each call."""
    pi.save_store(field(320), tmp_path / "store.zarr")
    (tmp_path / "net.py").write_text(NET.format(folder=str(tmp_path)))
    path = tmp_path / "job.toml"
    path.write_text(
        'data = "store.zarr"\nout = "out.zarr"\n[models.model]\nload = "net.py:build"\n'
    )
    return path


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client of a scheduler and two workers, started as users start them."""
    from distributed import Client

    file = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    shared = ["--scheduler-file", str(file), "--host", "127.0.0.1", "--no-dashboard"]
    commands = [
        ["scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0"],
        ["worker", "--nworkers", "2", "--nthreads", "1", "--memory-limit", "0"],
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *command, *shared], cwd=ROOT, stderr=subprocess.DEVNULL
        )
        for command in commands
    ]
    try:
        wait_until(file.exists)
        with Client(scheduler_file=str(file), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield client
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait(30)
