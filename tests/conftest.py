import gc
import os
import uuid
from pathlib import Path

import fsspec
import pytest
from hypothesis import settings

pytest_plugins = [
    "tests.engine.fixtures",
    "tests.models.fixtures",
    "tests.rasters.fixtures",
    "tests.tiers",
]

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("MPLBACKEND", "Agg")
# The workers fill the cores, so a library's idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On networks this small, JAX takes longer to optimise its code than to run it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# The frameworks make a million objects, which Python would otherwise search again and again.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which are not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("PATCHIMP_DATA", default))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; set PATCHIMP_DATA to their folder")
    return folder


@pytest.fixture
def bucket(monkeypatch):
    """The URL of a bucket on a real S3-compatible server, on loopback."""
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"key": "test", "secret": "test", "endpoint_url": endpoint}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    name = uuid.uuid4().hex  # the server keeps its buckets for as long as this process lives
    fsspec.filesystem("s3").mkdir(name)
    yield f"s3://{name}"
    server.stop()
