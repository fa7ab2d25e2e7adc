"""A naive loop over a result's donors, and a way to try a shortcut with no engine."""

import numpy as np
import pandas as pd

from patchimp._inputs.pool import Cells, Feed
from patchimp._models.adapters import adapt
from tests.reference import Shortcut, naive_loop

NUMBERS = ["slope", "wet ness", "C/N", "noise"]


def matrix(raw, rows):
    heads = raw if isinstance(raw, list) else [raw]
    return np.hstack([np.reshape(head, (rows, -1)) for head in heads])


def route_for(model, table, groups=((0,),), predictions=np.inf, **predict_kwargs):
    swaps = [{0: Cells(np.array(sorted(group)))} for group in groups]
    sample = Feed((table,), (1,), np.zeros((1, len(table)), int))
    return Shortcut.of(adapt(model, None, predict_kwargs), sample, swaps, matrix, None, predictions)


def assert_matches_loop(result, table, predict, features, tolerance=1e-9):
    """The result has these features, and the predictions that ``predict`` gives for each swap."""
    assert sorted(result["feature"].values) == sorted(features)
    result = result.isel(model=0).transpose("point", ..., missing_dims="ignore")
    table = pd.DataFrame(table)
    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(result["baseline_prediction"], predict(table), **close)
    swaps = [[name] for name in result["feature"].values]
    wanted = naive_loop(predict, table, swaps, result["donor"].values.T)
    np.testing.assert_allclose(
        result["prediction"].transpose("feature", "draw", ...), wanted, **close
    )
