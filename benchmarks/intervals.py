"""How long do intervals take on a large, reloaded result?

    python -m benchmarks.intervals [--scale 0.1]

The time is that of opening the saved result and calling `summary`, with no model or store.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import patchimp as pi
from benchmarks.timing import print_row, run_cases, timed

FEATURES, DRAWS, MODELS, POINTS = 174, 5, 10, 4000


def save_result(path, binary, features, models, points):
    """Save the result of linear models that differ as seeds do. The last three are counts."""
    rng = np.random.default_rng(0)
    names = [f"layer_{number}" for number in range(features)]
    table = pd.DataFrame(rng.normal(size=(points, features)).astype(np.float32), columns=names)
    slopes = rng.normal(size=features) / np.sqrt(features)
    observed = table.to_numpy() @ slopes + rng.normal(0, 0.5, points)
    table = table.assign(observed=observed > 0 if binary else observed)
    store = pi.from_table(table, target="observed", x=rng.random(points), y=rng.random(points))

    def predict(rows, model_slopes):
        signal = rows.to_numpy() @ model_slopes
        return expit(3 * signal) if binary else signal

    of_seeds = (slopes * rng.normal(1, 0.1, (models, features))).astype(np.float32)
    predictors = [partial(predict, model_slopes=of_seed) for of_seed in of_seeds]
    pi.permutation_importance(predictors, store, draws=DRAWS, out=path)


def intervals(path, metric, clusters):
    return pi.summary(pi.open_result(path), metric=metric, ci=0.95, clusters=clusters)


def summaries(scale):
    points = round(POINTS * scale)
    shape = f"{FEATURES} × {DRAWS} × {MODELS} × {points:,}"
    for binary, metrics in ((False, ["rmse", "ccc"]), (True, ["auc"])):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "result.zarr"
            save_result(path, binary, FEATURES, MODELS, points)
            for metric in metrics:
                for name, clusters in (("auto", "auto"), ("100 blocks", 0.1)):
                    seconds, table = timed(partial(intervals, path, metric, clusters))
                    assert (table["ci_low"] < table["ci_high"]).all()
                    print_row(shape, metric, name, f"{seconds:.1f}")


if __name__ == "__main__":
    columns = "features × draws × models × points", "metric", "clusters", "seconds"
    run_cases(__doc__, [summaries], columns)
