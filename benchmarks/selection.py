"""Time `Selection` beside scikit-learn's RFECV, and give the true skill of each one's choice.

    python -m benchmarks.selection [--scale 0.5] [--samples 3] [--trees 100]

Both get 170 layers with near-copies, and the same folds. RFECV has its default step and all the
cores. The surveys and their true skill are those of `simulations.selection`.
"""

import time

import numpy as np
from sklearn.feature_selection import RFECV
from sklearn.model_selection import PredefinedSplit

from benchmarks.timing import print_row, run_cases
from simulations.selection import FOLDS, Survey, forest, select, true_skill


def race(scale, samples, trees):
    """Print the wall-clock time and the true skill of both selections on 170 layers."""
    survey = Survey(points=round(300 * scale), layers=170, has_copies=True)
    for sample in range(samples):
        table, target, plot, places = survey.draw(np.random.default_rng(sample), survey.points)
        for method in ("Selection", "RFECV"):
            start = time.perf_counter()
            if method == "Selection":
                result = select(table, target, plot % FOLDS, places, trees)
                is_selected = result["selected"].sel(feature=list(table)).values
            else:
                peer = RFECV(forest(trees), cv=PredefinedSplit(plot % FOLDS), n_jobs=-1)
                is_selected = peer.fit(table, target).support_
            seconds = time.perf_counter() - start
            random = np.random.default_rng([1, sample])  # so that both meet the same new points
            skill = true_skill(survey, random, table, target, is_selected, trees)
            counts = is_selected.sum(), survey.drivers_kept(is_selected)
            print_row(sample, method, f"{seconds:.1f}", f"{skill:.3f}", *counts)


if __name__ == "__main__":
    options = {"--samples": {"type": int, "default": 3}, "--trees": {"type": int, "default": 100}}
    columns = "sample", "method", "seconds", "true R²", "layers", "drivers"
    run_cases(__doc__, [race], columns, options=options)
