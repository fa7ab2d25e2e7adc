"""A map's estimate, and what its job file can ask for."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely

import patchimp as pi
from patchimp._maps import scan
from tests.cli.test_command_line import patchimp as command
from tests.maps.test_cells import POINTS, QUICK, noise, total
from tests.rasters.synthetic import NORTH, UTM, WEST, layer, write

pytestmark = pytest.mark.slow

WESTERN_THIRD = shapely.box(WEST, NORTH - 200, WEST + 100, NORTH)


@pytest.fixture
def rasters(tmp_path):
    for seed, name in enumerate("ab"):
        write(tmp_path / "rasters" / f"{name}.tif", noise(seed))
    return tmp_path / "rasters"


def test_estimate_takes_a_map_s_arguments_in_their_order(rasters):
    store = pi.extract(rasters, POINTS, window=1)
    for estimate in (
        pi.estimate(total, store, rasters, QUICK, mask=WESTERN_THIRD),
        pi.estimate(total, store, rasters, method=QUICK, mask=WESTERN_THIRD),
        pi.estimate(total, store=store, rasters=rasters, method=QUICK, mask=WESTERN_THIRD),
    ):
        assert (estimate.points, estimate.unit, estimate.draws) == (200, "cells", 2)
        assert estimate.input_bytes == 200 * 2 * 4
    with pytest.raises(pi.PatchimpError, match="`step` is an option of a map"):
        pi.estimate(total, store, QUICK, step=2)


@pytest.mark.parametrize("is_small", [True, False])
def test_the_estimate_counts_all_that_a_coarse_map_reads(monkeypatch, is_small):
    monkeypatch.setattr(scan, "_IN_MEMORY_BYTES", 10**6 * is_small)
    fine = layer().interp(x=WEST + 5 * np.arange(1.5, 59), y=NORTH - 5 * np.arange(1.5, 39))
    rasters = {"a": layer(noise(0)), "fine": fine}
    store = pi.extract(rasters, POINTS, window=1, like="a")
    estimate = pi.estimate(total, store, rasters, QUICK, step=10)
    # Every cell from the first mapped one to the last, and four of the finer layer under each.
    assert (estimate.points, estimate.input_bytes) == (6, 11 * 21 * (1 + 4) * 4)
    assert 0 < estimate.reading_seconds < estimate.core_seconds
    assert "of it reading" in repr(estimate)


def test_a_job_takes_a_mask_zones_an_error_and_weights_for_applicability(tmp_path, rasters):
    pi.extract(rasters, POINTS, window=1, out=tmp_path / "store.zarr")
    geopandas.GeoSeries([WESTERN_THIRD], crs=UTM).to_file(tmp_path / "mask.gpkg")
    zones = np.repeat([[1], [2]], 10, axis=0).repeat(30, axis=1).astype("uint8")
    write(tmp_path / "zones.tif", zones)
    (tmp_path / "model.py").write_text("def build():\n    return lambda x: x.sum((1, 2, 3))\n")
    job = tmp_path / "job.toml"
    job.write_text(
        'data = "store.zarr"\nrasters = "rasters"\nout = "maps.zarr"\nmask = "mask.gpkg"\n'
        'zones = "zones.tif"\napplicability = { a = 1, b = 0 }\n'
        '[shapley]\nerror = 0.05\n[models.sum]\nload = "model.py:build"\n'
    )
    assert "200 cells" in command("map", job, "--dry-run")
    table_file = tmp_path / "maps_zones.csv"
    table_file.write_text("mine")
    assert "already holds 'maps_zones.csv'" in command("map", job, fails=True)
    table_file.unlink()

    command("map", job)
    shares = noise(0)[:, :10] - pi.extract(rasters, POINTS, window=1)["patches"][:, 0].mean().item()
    by_zone = pd.read_csv(table_file).query("feature == 'a'")["mean_attribution"]
    np.testing.assert_allclose(by_zone, [shares[:10].mean(), shares[10:].mean()], atol=1e-6)
    with rasterio.open(tmp_path / "maps_geotiffs" / "dissimilarity.tif") as file:
        assert file.read(masked=True).count() == 200
    assert pi.open_result(tmp_path / "maps.zarr")["most_dissimilar"].max() == 0
    shown = command("show", tmp_path / "maps.zarr", "--by", tmp_path / "zones.tif")
    assert [line.split()[0] for line in shown.splitlines()[2:]] == ["group", "1", "1", "2", "2"]
