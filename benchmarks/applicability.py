"""Measure the processor time that applicability adds to a map.

    python -m benchmarks.applicability [--scale 0.5]

The model is linear and uses every layer, so that no layer is dropped. The scale multiplies the
number of points.
"""

import time

import numpy as np
from sklearn.linear_model import LinearRegression

import patchimp as pi
from benchmarks.timing import print_row, run_cases
from simulations.applicability import QUICK, as_rasters, correlated_layers, store_at


def cost(scale):
    for count, window, points in [(20, 1, 1000), (20, 5, 1000), (170, 5, 1000), (20, 5, 25_000)]:
        points = round(points * scale)
        rng = np.random.default_rng(0)
        rasters = as_rasters(correlated_layers(rng, count, 200))
        rows, cols = np.divmod(rng.choice(196**2, points, replace=False), 196) + np.array(2)
        store = store_at(rasters, rows, cols, rng.normal(size=points), window)
        inputs = pi.Inputs([window], layout="table").fit(store)
        [table] = inputs.arrays(store)
        model = pi.Model(LinearRegression().fit(table, table.sum(axis=1)), inputs)

        seconds = {}
        for step in (200, 200, 1):  # the first warms up, and the second is all set-up
            for applicability in (True, False):
                start = time.process_time()
                options = {"step": step, "applicability": applicability}
                pi.map_attribution(model, store, rasters, QUICK, **options)
                seconds[step, applicability] = time.process_time() - start
        set_up, whole = (seconds[step, True] - seconds[step, False] for step in (200, 1))
        print_row(count, window, f"{points:,}", f"{set_up:.1f}", f"{(whole - set_up) / 0.04:.0f}")


if __name__ == "__main__":
    columns = "layers", "window", "points", "set-up (CPU s)", "CPU s per million cells"
    run_cases(__doc__, [cost], columns)
