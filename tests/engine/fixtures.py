import subprocess
import sys
from contextlib import ExitStack, contextmanager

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


@pytest.fixture
def cluster(shared_cluster, request):
    """A client of a scheduler and two workers, which stop after the last test that needs them."""
    client, stop = shared_cluster
    client.wait_for_workers(2, timeout=60)  # an earlier test may have killed them
    yield client
    users = [test for test in request.session.items if "cluster" in test.fixturenames]
    if users and request.node is users[-1]:
        stop()  # as even an idle cluster keeps a core partly busy


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield stack.enter_context(started_cluster(tmp_path_factory.mktemp("cluster"))), stack.close


@contextmanager
def started_cluster(folder):
    """Start a scheduler and two workers as users do, and give a client of them."""
    from distributed import Client

    file = folder / "scheduler.json"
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
            yield client
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait(30)
