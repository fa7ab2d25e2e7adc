"""A plain table's columns of coordinates give its intervals their spatial clusters."""

import numpy as np
import pandas as pd
import pytest

import patchimp as pi

MODEL = pi.Model(lambda table: table["clay"], pi.Inputs(["clay"], layout="table"))


def farms(x_name, y_name):
    random = np.random.default_rng(0)
    farm = random.integers(40, size=400)
    x, y, level = random.normal(size=(3, 40))[:, farm]
    clay = 2 * level + random.normal(size=400)
    carbon = clay + random.normal(size=400)
    return pd.DataFrame({x_name: x, y_name: y, "clay": clay, "carbon": carbon})


def interval(data):
    table = pi.summary(pi.importance(MODEL, data, target="carbon"), ci=0.95)
    return table.loc["clay", ["ci_low", "ci_high"]].to_numpy(float)


@pytest.mark.parametrize(("x", "y"), [("lon", "lat"), ("Easting", "Northing")])
def test_they_serve_as_if_they_had_been_named(x, y):
    table = farms(x, y)
    as_named = interval(pi.from_table(table, x=x, y=y))
    assert np.ptp(interval(table)) == pytest.approx(np.ptp(as_named), rel=0.15)
    assert np.ptp(interval(table)) > 1.5 * np.ptp(interval(farms("a", "b")))


@pytest.mark.parametrize(("x", "y"), [("x", "y"), ("east", "north")])
def test_names_that_may_be_covariates_are_not_taken_for_coordinates(x, y):
    np.testing.assert_array_equal(interval(farms(x, y)), interval(farms("a", "b")))
