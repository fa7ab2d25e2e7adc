"""A result of folds takes little memory, and behaves as if it held every NaN."""

import copy
import pickle

import dask
import numpy as np
import pytest
import xarray as xr

import patchimp as pi

LAYERS = np.random.default_rng(0).normal(size=(100, 30))


def explained(**options):
    folds = [
        pi.Model(lambda rows, fold=fold: rows[:, 0] * rows[:, fold], rows=range(fold, 100, 5))
        for fold in range(5)
    ]
    return pi.importance(folds, LAYERS, pi.Shapley(), target=LAYERS[:, 0], **options)


@pytest.fixture(scope="module")
def compact():
    return explained()


@pytest.fixture(scope="module")
def plain():
    return explained(compute=False).compute()


def test_five_folds_take_under_a_third_of_the_memory(compact, plain):
    assert isinstance(plain["sage"].data, np.ndarray)
    assert compact.nbytes < plain.nbytes / 3
    assert len(pickle.dumps(compact)) < plain.nbytes / 3
    xr.testing.assert_identical(compact, plain)


def doubled_in_place(terms):
    terms = terms.copy()
    terms *= 2
    return terms


def with_a_value_set(terms):
    terms = terms.copy()
    terms[1, 2, 3, :10] = 7
    return terms


USES = [
    lambda terms: terms.mean("point").std("draw", ddof=1),
    lambda terms: terms.weighted(terms["point"] + 1.0).mean(["model", "point"]),
    lambda terms: terms.isel(model=-1, feature=slice(None, 3, -2)),
    lambda terms: terms.isel(model=[3, 0], feature=2, point=[5, 1, 8]),
    lambda terms: terms.isel(model=terms["point"] % 5, point=terms["point"]),
    lambda terms: terms.sel(feature="x1").transpose("point", ...),
    lambda terms: terms.transpose("draw", ...).astype("float32").round(2),
    lambda terms: terms.where(terms["point"] > 50, drop=True).fillna(0),
    lambda terms: np.sqrt(abs(terms)) + terms,
    lambda terms: terms.groupby(terms["point"] % 2).max(),
    lambda terms: terms.quantile(0.9, ["model", "point"]),
    lambda terms: terms.to_series().to_xarray(),
    lambda terms: terms.chunk(model=2).sum("model").compute(),
    lambda terms: xr.concat([terms, terms], "run"),
    lambda terms: pickle.loads(pickle.dumps(copy.deepcopy(terms))),
    doubled_in_place,
    with_a_value_set,
]


@pytest.mark.parametrize("use", USES)
def test_xarray_treats_it_as_the_plain_array(compact, plain, use):
    xr.testing.assert_allclose(use(compact["sage"]), use(plain["sage"]))
    xr.testing.assert_identical(compact["sage"], plain["sage"])


@pytest.mark.filterwarnings("ignore:endian-ness")
def test_it_is_shown_and_saved(compact, plain, tmp_path):
    assert "sage" in repr(compact)
    assert "sage" in compact._repr_html_()
    compact.to_netcdf(tmp_path / "result.nc")
    compact.to_zarr(tmp_path / "result.zarr", zarr_format=2)
    for name in ("result.nc", "result.zarr"):
        np.testing.assert_array_equal(pi.open_result(tmp_path / name)["sage"], plain["sage"])


def test_a_cluster_gives_the_same(compact, cluster):
    with dask.config.set(scheduler=cluster), cluster.as_current():
        result = explained()
    assert result.nbytes == compact.nbytes
    xr.testing.assert_allclose(result, compact)
