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


@pytest.mark.filterwarnings("ignore:Of the map's")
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

    def weighed(patches):
        return np.nan_to_num(patches).reshape(len(patches), -1) @ np.arange(patches[0].size)

    def mapped(rasters):
        return pi.map_attribution(weighed, store, rasters, pi.Shapley(draws=2), time=2003)

    maps = mapped(dict(reversed(rasters.items()), extra=raster))
    at_points = maps["prediction"].sel(x=store["x"], y=store["y"], method="nearest")
    np.testing.assert_allclose(at_points, weighed(store["patches"].values), 1e-6)
    with pytest.raises(pi.PatchimpError, match="lack the layers 'height', 'cover'"):
        mapped(steps(DAYS))
    with pytest.raises(pi.PatchimpError, match="carries the nodata code"):
        mapped(rasters | {"height": layer(nodata=0)})


def bounded(edges, ends=None):
    """A Dataset whose steps are dated in the middle of their bounds."""
    starts, ends = (edges[:-1], edges[1:]) if ends is None else (edges, ends)
    middles = [start + (end - start) / 2 for start, end in zip(starts, ends, strict=True)]
    cube = steps(middles).to_dataset().assign(time_bnds=(("time", "nv"), np.c_[starts, ends]))
    cube["time"].attrs["bounds"] = "time_bnds"
    cube["time"].encoding.update(units="days since 2000-01-01", dtype="f8")
    return cube


MONTHS = pd.date_range("2010-01-01", periods=13, freq="MS")
IN_MONTHS = {"2010-01-01": 0, "2010-06-10": 5, "2010-06-20": 5, "2010-11-01": 10, "2010-12-31": 11}


@pytest.mark.slow
@pytest.mark.parametrize("calendar", ["standard", "360_day", "noleap"])
@pytest.mark.parametrize("form", ["memory", "reversed", "zarr", "file", "undecoded", "DataArray"])
def test_a_date_gets_the_step_whose_bounds_hold_it(tmp_path, form, calendar):
    pytest.importorskip("netCDF4")
    cube = bounded(xr.date_range("2010-01-01", periods=13, freq="MS", calendar=calendar))
    cube.to_netcdf(path := tmp_path / "a.nc")
    if form == "zarr":
        cube.to_zarr(path := tmp_path / "a.zarr", consolidated=False)
    with xr.open_dataset(tmp_path / "a.nc", decode_times=form != "undecoded") as opened:
        sources = {
            "memory": cube,
            "reversed": cube.isel(time=slice(None, None, -1)),
            "undecoded": opened,
            "DataArray": opened["ndvi"].isel(time=[0, 3, 5, 10, 11]),
        }
        assert taken(sources.get(form, path), list(IN_MONTHS)) == list(IN_MONTHS.values())


def test_bounds_in_months_and_bounds_that_name_the_last_day():
    attrs = {"units": "months since 2010-01-01", "bounds": "edges"}
    edges = ("time", "nv"), np.c_[0:12, 1:13]
    in_months = steps(np.arange(1, 13)).to_dataset().assign(edges=edges)
    in_months["time"].attrs.update(attrs)  # dated at the ends of their months
    to_last_days = bounded(MONTHS[:-1], MONTHS[1:] - pd.Timedelta(days=1))
    for cube in (in_months, to_last_days):
        assert taken(cube, [*IN_MONTHS, "2010-01-31T15:00"]) == [*IN_MONTHS.values(), 0]


def test_a_date_that_no_bounds_hold_gets_no_step():
    cube = bounded(MONTHS).drop_isel(time=5)
    with pytest.warns(pi.PatchimpWarning, match="2 of 3 points are dated outside the time bounds"):
        assert_array_equal(taken(cube, ["2010-06-10", "2010-07-01", "2011"]), [np.nan, 6, np.nan])
    with pytest.raises(pi.PatchimpError, match=r"No point has a date.*within the time bounds"):
        taken(cube, [2015])


def test_overlapping_bounds_cannot_choose_and_leave_it_to_the_dates():
    running_means = bounded(MONTHS[:-3], MONTHS[3:])
    assert taken(running_means, ["2010-02-20", "2010-03-20"]) == [0, 1]


def test_lost_bounds_are_refused_unless_the_dates_are_plainly_starts():
    array = bounded(MONTHS)["ndvi"]
    with pytest.raises(pi.PatchimpError, match=r"'time_bnds', which is absent.*assign_coords"):
        taken(array, ["2010-06-10"])
    assert taken(array.assign_coords(time=MONTHS[:-1]), ["2010-06-10"]) == [5]
    still_naming = array.assign_coords(time=("time", MONTHS[:-1], {"bounds": "time_bnds"}))
    assert taken(still_naming, ["2010-06-10"]) == [5]


def test_a_map_goes_by_the_bounds_too():
    cube = bounded(MONTHS)
    store = pi.extract(cube, at((5, 7), (6, 8), (9, 9)).assign(day=2010), window=1, time="day")
    draw = partial(pi.map_attribution, lambda x: x[:, 0, 0, 0], store, cube)
    assert_array_equal(draw(time="2010-06-10")["prediction"].squeeze(), field() + 50_000)
    with pytest.raises(pi.PatchimpError, match="no step whose time bounds hold 2011"):
        draw(time=2011)


@pytest.mark.parametrize(
    "dates",
    ["2020.06 2020.11", "2020.1", "2020.6 2020.11", "2020 2020.11", "2020.153", "2020.0615"],
)
def test_decimals_that_may_be_months_or_days_are_refused(tmp_path, dates):
    at(*[(0, 0)] * len(dates.split())).assign(when=dates.split()).to_csv(tmp_path / "points.csv")
    cube = steps(pd.date_range("2020-01-01", periods=12, freq="MS"))
    with pytest.raises(pi.PatchimpError, match=r"may be a month or a day.*2020-11"):
        pi.extract(cube, tmp_path / "points.csv", window=1, time="when")


def test_months_as_text_and_plain_fractions_of_years_are_read():
    cube = steps(pd.date_range("2020-01-01", periods=12, freq="MS"))
    assert taken(cube, ["2020.06", "2020.11", "2020-10"]) == [5, 10, 9]
    assert taken(cube, [2020.11, 2020.875]) == [1, 10]


@pytest.mark.parametrize("spelt", [int, float, str, lambda year: pd.Period(year, "Y")])
def test_a_bare_year_takes_the_step_of_that_year(spelt):
    summers = steps(pd.to_datetime(["2001-07-01", "2002-07-01", "2002-09-01", "2005-12-31"]))
    assert taken(summers, [spelt(year) for year in (2001, 2002, 2004, 2005, 2009)]) == [
        0,
        1,
        2,
        3,
        3,
    ]
    assert taken(summers, ["2002-01-01", "2002"]) == [0, 1]
    store = pi.extract(summers, at((5, 7), (6, 8)).assign(year=2001), window=1, time="year")
    maps = pi.map_attribution(lambda x: x[:, 0, 0, 0], store, summers, time=spelt(2005))
    assert_array_equal(maps["prediction"], field() + 30_000)


def test_a_bare_year_keeps_to_bounds_that_hold_its_start():
    water_years = bounded(pd.to_datetime(["2000-10-01", "2001-10-01", "2002-10-01"]))
    assert taken(water_years, [2000, 2001, 2002]) == [0, 0, 1]
