import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import xarray as xr

import patchimp as pi
from tests.rasters.synthetic import UTM, layer, write

# In a process of its own, as GDAL can hold the interpreter's lock while it waits for an answer.
SERVER = """
import sys
from aiohttp import web
app = web.Application()
app.router.add_static("/", sys.argv[1])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), print=None)
"""


@pytest.fixture
def raster(tmp_path):
    return write(tmp_path / "cov" / "field.tif")


@pytest.fixture
def cube():
    import rioxarray  # noqa: F401

    rain = layer()
    months = pd.to_datetime(["2020-01-01", "2020-02-01"])
    heat = xr.concat([rain + 1, rain + 2], pd.Index(months, name="time"))
    return xr.Dataset({"rain": rain, "heat": heat}).rio.write_crs(UTM).rio.write_transform()


@pytest.fixture(scope="session")
def land(tmp_path_factory):
    return pi.datasets.landscape(tmp_path_factory.mktemp("landscape"), points=120)


@pytest.fixture
def serve(monkeypatch):
    """Serve a folder on loopback, with range requests, and give its URL."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        servers.append(subprocess.Popen([sys.executable, "-c", SERVER, str(folder), str(port)]))
        while servers[-1].poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return f"http://127.0.0.1:{port}"
            time.sleep(0.05)
        raise RuntimeError("the web server did not start")

    yield start
    for server in servers:
        server.kill()
        server.wait()
