"""Each point takes the layers of its own date, and a store's patches can be cut again."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from rasterio import Affine

import patchimp as pi
from patchimp._cli import main
from patchimp._extraction import cutting
from patchimp._extraction.cutting import Cutter, cut_into_memory
from patchimp._extraction.layers import reopen_layers
from tests.rasters.synthetic import NORTH, WEST, at, centres, channels, field, layer, patch, write

DAYS = pd.to_datetime(["2001-03-01", "2001-03-17", "2002-01-01", "2004-07-01", "2009-12-31"])


def steps(times, name="time"):
    """Step k holds the field plus 10,000 k."""
    cube = xr.concat([layer() + 10_000 * k for k in range(len(times))], name)
    return cube.assign_coords({name: times}).rename("ndvi")


def taken(cube, dates):
    points = at(*[(0, 0)] * len(dates)).assign(date=dates)
    return (centres(pi.extract(cube, points, window=1, time="date"))[:, 0] / 10_000).tolist()


@pytest.mark.parametrize("form", ["memory", "lazy", "shuffled", "a.nc", "a.zarr"])
def test_each_point_gets_what_sel_with_ffill_gives(raster, tmp_path, monkeypatch, form):
    monkeypatch.setattr(cutting, "TASK_BYTES", 1000)
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 20, (30, 2))
    dates = [*DAYS, *(DAYS[0] + pd.to_timedelta(rng.integers(0, 4000 * 24, 25), "h"))]
    source = cube = steps(DAYS).to_dataset()
    if form == "lazy":
        source = cube.chunk(time=2, x=9).transpose("x", "time", "y")
    elif form == "shuffled":
        source = cube.isel(time=[3, 0, 4, 2, 1])
    elif form == "a.nc":
        pytest.importorskip("netCDF4")
        cube.to_netcdf(source := tmp_path / form)
    elif form == "a.zarr":
        cube.to_zarr(source := tmp_path / form, consolidated=False)
    out = tmp_path / "out.zarr" if form == "a.nc" else None
    store = pi.extract(
        [source, raster], at(*cells).assign(day=dates), window=3, time="day", out=out
    )
    assert channels(store) == ["ndvi", "field"]
    for found, cell, date in zip(store["patches"].values, cells, dates, strict=True):
        step = cube["ndvi"].sel(time=date, method="ffill").values
        assert_array_equal(found, [patch(step, *cell, 3), patch(field(), *cell, 3)])


def test_only_the_steps_that_points_need_are_read():
    cube, read = steps(DAYS).chunk(time=1), []

    def noting(block):
        read.append(block.flat[0] // 10_000)
        return block

    cube.data = cube.data.map_blocks(noting, meta=cube.data._meta)
    assert taken(cube, ["2001-04-01", "2005-01-01", "2001-05-01"]) == [1, 3, 1]
    assert sorted(read) == [1, 3]


@pytest.mark.parametrize(
    "dates",
    [
        [2002, 2005],
        [2002.0, 2004.6],
        ["2002", "2005"],
        [20020101, 20040701],
        ["2002-01-01", "2004-07-01T08:00"],
        ["2004-07-01T01:00+02:00", "2004-06-30T23:00-02:00"],
        pd.to_datetime(["2002-05-01", "2005-01-01"]).date,
        pd.period_range("2002-01", periods=2, freq="36M"),
    ],
)
def test_dates_as_people_write_them(dates):
    assert taken(steps(DAYS), dates) == [2, 3]


def test_steps_in_years_and_in_other_calendars():
    assert taken(steps([2000, 2005, 2010], "year"), ["2004-12-31", "2005-01-01", "2030"]) == [
        0,
        1,
        2,
    ]
    pytest.importorskip("cftime")
    days = xr.date_range("2001-02-28", periods=4, calendar="360_day", use_cftime=True)
    assert taken(steps(days), ["2001-02-28", "2001-03-01"]) == [0, 3]


def test_points_with_no_step_are_missing_there_and_counted(raster):
    points = at(*[(5, 7)] * 3).assign(date=["1999-01-01", None, "2002-01-01"])
    with (
        pytest.warns(pi.PatchimpWarning, match="1 of 3 points have no date"),
        pytest.warns(pi.PatchimpWarning, match="1 of 3 points are dated before.*'ndvi'"),
    ):
        store = pi.extract([steps(DAYS), raster], points, window=1, time="date")
    assert_array_equal(centres(store), [[np.nan, 507], [np.nan, 507], [20_507, 507]])


@pytest.mark.parametrize(
    ("cube", "dates", "message"),
    [
        (steps(DAYS), ["03/04/2005"], "begin with the year.*'03/04/2005'"),
        (steps(DAYS), [38000], "begin with the year"),
        (steps(DAYS), [pd.Timedelta(days=3)], "begin with the year"),
        (steps(DAYS), [1990], "No point has a date"),
        (steps(DAYS[[0, 0]]), [2005], "share one"),
        (steps(DAYS).drop_vars("time"), [2005], "no known dates"),
        (layer(), [2005], "no raster has a dimension of dates"),
    ],
)
def test_dates_that_cannot_be_matched(cube, dates, message):
    with pytest.raises(pi.PatchimpError, match=message):
        taken(cube, dates)


def test_time_on_the_command_line_and_on_a_second_grid(tmp_path):
    paths = [tmp_path / name for name in ("cube.zarr", "points.csv", "out.zarr")]
    steps(DAYS).to_zarr(paths[0], consolidated=False)
    at((5, 7), (6, 8)).assign(year=[2003, 2010]).to_csv(paths[1])
    run = CliRunner().invoke(main, ["extract", *map(str, paths), "--window=1", "--time=year"])
    assert "At each point's year: ndvi" in run.output
    store = pi.add_patches(paths[2], paths[0], name="wide", window=3, time="year")
    assert centres(store).tolist() == centres(store, "wide").tolist() == [[20_507], [40_608]]


def test_the_record_in_a_store_cuts_the_same_patches_again(raster, tmp_path):
    coarse = Affine(25, 0, WEST - 4, 0, -25, NORTH + 6)
    rasters = {
        "height": write(tmp_path / "a.tif", np.where(field() == 203, -9999, field()), coarse),
        "cover": (steps(DAYS) % 7).isel(x=slice(1, None)),
        "ndvi": steps(DAYS).coarsen(x=2, y=2).mean(),
    }
    points = at((5, 7), (0, 1), (19, 29)).assign(year=2003)
    options = {"like": raster, "categorical": "cover", "time": "year", "out": tmp_path / "s.zarr"}
    with pytest.warns(pi.PatchimpWarning, match="-9999"):
        store = pi.extract(rasters, points, window=3, **options)
    patches = store["patches"]
    reopen = partial(reopen_layers, patches.attrs, list(rasters))
    layers = reopen(dict(reversed(rasters.items()), extra=raster), date=2003)
    cutter = Cutter(layers, points[["x", "y"]].values, None, 3)
    assert_array_equal(cut_into_memory(cutter, progress=False), patches)
    with pytest.raises(pi.PatchimpError, match="lack the layers 'height', 'cover'"):
        reopen(steps(DAYS))
    with pytest.raises(pi.PatchimpError, match="carries the nodata code"):
        reopen(rasters | {"height": layer(nodata=0)})
