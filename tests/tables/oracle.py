"""A naive loop over a result's donors, and a way to try a shortcut with no engine."""

import numpy as np
import pandas as pd

from patchimp._models.adapters import adapt
from patchimp._models.adapters.base import Workload
from patchimp._models.route import Block, Cells

NUMBERS = ["slope", "wet ness", "C/N", "noise"]


def matrix(raw, rows):
    heads = raw if isinstance(raw, list) else [raw]
    return np.hstack([np.reshape(head, (rows, -1)) for head in heads])


def route_for(model, table, groups=((0,),), seconds=np.inf, **predict_kwargs):
    swaps = [{0: Cells(np.array(sorted(group)))} for group in groups]
    sample = Block((table,), (1,), np.zeros((1, len(table)), int))
    workload = Workload(sample, swaps, len(table), matrix, None, seconds)
    return adapt(model, None, predict_kwargs).shortcut(workload)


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
