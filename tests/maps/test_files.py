"""Maps on disk: zarr that resumes, GeoTIFFs, and the command that writes both."""

import os
import shutil

import dask
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from click.testing import CliRunner

import patchimp as pi
from patchimp._cli import main
from tests.engine.support import saved_answers, start, wait_until
from tests.maps.support import entangled

pytestmark = pytest.mark.slow

QUICK = pi.Shapley(draws=2)
MODEL = """
import os, time
import numpy as np

def build(folder=os.getcwd()):
    def predict(x):
        if os.path.exists(folder + "/dawdle") and os.path.exists(folder + "/maps.zarr/prediction"):
            time.sleep(0.03)
        return x[:, 4, 2, 2] * x[:, 7].mean(axis=(1, 2))
    return predict
"""


@pytest.fixture
def map_job(tmp_path, land, store):
    shutil.copytree(land.rasters, tmp_path / "rasters")
    pi.save_store(store, tmp_path / "store.zarr")
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "job.toml").write_text(
        'data = "store.zarr"\nrasters = "rasters"\nout = "maps.zarr"\nstep = 3\n'
        '[shapley]\ndraws = 2\n[models.model]\nload = "model.py:build"\n'
    )
    return tmp_path / "job.toml"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_a_killed_map_resumes_to_the_undisturbed_one(map_job, land, store):
    folder = map_job.parent
    (folder / "dawdle").touch()
    process = start("map", map_job, env=os.environ | {"DASK_SCHEDULER": "threads"})
    wait_until(lambda: len(saved_answers(folder / "maps.zarr")) >= 3 or process.poll())
    process.kill()
    process.communicate()
    (folder / "dawdle").unlink()
    with pytest.raises(pi.PatchimpError, match="finish"):
        pi.open_result(folder / "maps.zarr")
    assert not (folder / "maps_geotiffs").exists()

    resumed = command("map", map_job, "--progress")
    assert resumed.exit_code == 0, resumed.output
    assert "Predicting:   0%" not in resumed.output
    assert "Predicting: 100%" in resumed.output
    expected = pi.map_attribution(
        lambda x: x[:, 4, 2, 2] * x[:, 7].mean(axis=(1, 2)), store, land.rasters, QUICK, step=3
    )
    xr.testing.assert_identical(pi.open_result(folder / "maps.zarr").compute(), expected)
    assert command("map", map_job).exit_code == 0
    shown = command("show", folder / "maps.zarr").output.splitlines()
    assert {shown[3].split()[0], shown[4].split()[0]} == {"ndvi", "wetness"}


def test_show_keeps_to_the_target_and_the_top_of_a_map(tmp_path, land, store):
    def model(x):
        return x[:, [4, 7], 2, 2]

    store, out = store.assign(other=store["carbon"]), tmp_path / "maps.zarr"
    pi.map_attribution(
        model, store, land.rasters, QUICK, step=9, target=["carbon", "other"], out=out
    )
    shown = command("show", out, "--target", "other", "--top", 1).output.splitlines()
    assert [line.split()[0] for line in shown[2:4]] == ["feature", "wetness"]
    assert shown[4:] == ["and 5 more, which `patchimp show` lists"]
    assert "Unknown target 'clay'" in command("show", out, "--target", "clay").output


def test_the_command_checks_first_and_leaves_the_users_files(map_job):
    folder = map_job.parent
    before = set(folder.iterdir())
    assert "4,489 cells, 6 features, 2 draw(s)" in command("map", map_job, "--dry-run").output
    assert set(folder.iterdir()) - {folder / "__pycache__"} == before
    (folder / "maps_geotiffs").mkdir()
    (mine := folder / "maps_geotiffs" / "dominant.tif").write_text("mine")
    assert "already holds 'dominant.tif'" in command("map", map_job).output
    assert not (folder / "maps.zarr").exists()
    assert command("map", map_job, "--overwrite").exit_code == 0
    mine.write_text("edited")
    assert "already holds 'dominant.tif'" in command("map", map_job).output
    assert mine.read_text() == "edited"
    assert not list(mine.parent.glob(".*"))


def test_a_run_does_not_resume_once_anything_has_changed(tmp_path, land, store):
    rasters = shutil.copytree(land.rasters, tmp_path / "rasters")
    call = {"models": entangled, "store": store, "rasters": rasters, "method": QUICK, "step": 10}
    call["out"] = rasters / "maps.zarr"  # where it is not taken for a layer
    first = pi.map_attribution(**call).compute()
    xr.testing.assert_identical(pi.map_attribution(**call).compute(), first)
    edited = store.copy(deep=True)
    edited["patches"][100, 5, 0, 0] += 1
    for change, message in [
        ({"models": lambda x: entangled(x) + 1}, "predictions of model 'model'"),
        ({"rows": range(50)}, "the background points"),
        ({"store": edited}, r"the store's values \(patches\)"),
        ({"step": 11}, "the setting `step`"),
        ({"method": pi.Shapley(draws=3)}, "the setting `draws`"),
    ]:
        with pytest.raises(pi.PatchimpError, match=f"What changed: .*{message}"):
            pi.map_attribution(**call | change)
    with rasterio.open(rasters / "noise.tif", "r+") as file:
        file.write(np.zeros((1, 1, 1), "float32"), window=((190, 191), (0, 1)))
    with pytest.raises(pi.PatchimpError, match=r"changed: the values of the layer 'noise'\."):
        pi.map_attribution(**call)
    xr.testing.assert_identical(pi.open_result(call["out"]).compute(), first)


def test_a_cluster_gives_the_same_map(tmp_path, land, store, cluster):
    expected = pi.map_attribution(entangled, store, land.rasters, QUICK, step=5)
    with dask.config.set(scheduler=cluster):
        for options in ({}, {"out": tmp_path / "maps.zarr"}, {"compute": False}):
            maps = pi.map_attribution(entangled, store, land.rasters, QUICK, step=5, **options)
            xr.testing.assert_identical(maps.compute(), expected)
