"""A naive loop over a result's donors."""

import numpy as np
import pandas as pd

NUMBERS = ["slope", "wet ness", "C/N", "noise"]


def swapped(table, columns, donors):
    copy = table.copy()
    for column in columns:
        copy[column] = table[column].iloc[donors].set_axis(table.index)
    return copy


def assert_matches_loop(result, table, predict, features, tolerance=1e-9):
    """The result has these features, and the predictions that ``predict`` gives for each swap."""
    assert sorted(result["feature"].values) == sorted(features)
    result = result.isel(model=0).transpose("point", ..., missing_dims="ignore")
    table = pd.DataFrame(table)
    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(result["baseline_prediction"], predict(table), **close)
    for feature in features:
        for draw in result["draw"].values:
            wanted = predict(swapped(table, [feature], result["donor"].sel(draw=draw).values))
            found = result["prediction"].sel(feature=feature, draw=draw)
            np.testing.assert_allclose(found, wanted, **close)
