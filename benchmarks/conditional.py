"""Time `Conditional` beside `Permutation`, and beside hidimstat's CFI on a table.

    python -m benchmarks.conditional [--scale 0.1]

Times are whole calls of five draws, with the fitting of the regressions, after a small call that
loads and compiles what each needs. CFI takes the quickest of its own ridge and plain least squares,
in one process or on every core. It has other donors, so the answers agree only up to shuffle noise:
the difference is the largest between the rises in squared error, as a share of the largest rise.
"""

import argparse
import sys
import warnings
from functools import partial
from itertools import product

import numpy as np
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor
from sklearn.linear_model import LinearRegression, RidgeCV

import patchimp as pi
from benchmarks import tables
from benchmarks.timing import CORES, print_header, print_row, timed

DRAWS = 5
FEATURES = 100
TOLERANCE = 0.1


def beside_permutation(case, model, data, repeats, **options):
    def call(method, rows=None):
        method = method(draws=DRAWS)
        return pi.importance(model, data, method, rows=rows, progress=False, **options)

    call(pi.Conditional, rows=range(64))
    plain, _ = timed(partial(call, pi.Permutation), repeats)
    seconds, result = timed(partial(call, pi.Conditional), repeats)
    times = f"{plain:.3g}", f"{seconds:.3g}", f"{seconds / plain:.2f} of its time", "at most 2"
    print_row(case, "Permutation", *times, result["route"].item(), "")


def lean(scale):
    import torch

    from benchmarks import architectures as nets

    design = nets.DESIGNS["lean"]
    net = nets.built(nets.TwoWindows, design)
    patches = nets.random_patches(max(round(512 * scale), 200), design.channels, 15)
    with torch.no_grad():
        target = net(*(torch.tensor(own) for own in nets.crops(patches, design.windows)))
    store = pi.from_arrays(patches, target=target.numpy().ravel())
    model = pi.Model(net, pi.Inputs(list(design.windows)))
    beside_permutation(f"lean, {len(patches):,} points", model, store, repeats=1)


def forest_wide(scale):
    values, target = tables.sample(max(round(1000 * scale), 200), 173, "rmse", seed=1)
    forest = tables.random_forest().fit(*tables.sample(tables.TRAINING_ROWS, 173, "rmse", seed=0))
    case = f"random forest, 173 features, {len(values):,} points"
    beside_permutation(case, forest.set_params(n_jobs=1), values, repeats=3, target=target)


def correlated(rows, seed):
    values, _ = tables.sample(rows, FEATURES, "rmse", seed)
    values[:, 1:] += 0.7 * values[:, :-1]
    noise = np.random.default_rng([seed, 1]).normal(size=rows)
    return values, values[:, :10] @ np.linspace(2, 0.2, 10) + noise


def beside_cfi(name, model, scale, jobs, repeats):
    """Whether the answers agree."""
    from hidimstat import CFI

    values, target = correlated(max(round(2000 * scale), 600), seed=1)
    model.fit(*correlated(tables.TRAINING_ROWS, seed=0))
    if hasattr(model, "n_jobs"):
        model.set_params(n_jobs=1)  # the peer's own jobs fill the cores

    def ours():
        method = pi.Conditional(draws=DRAWS)
        return pi.importance(model, values, method, target=target, progress=False)

    def peer(regression, jobs):
        options = {"feature_types": "continuous", "n_jobs": jobs, "random_state": 0}
        cfi = CFI(model, n_permutations=DRAWS, imputation_model_continuous=regression(), **options)
        return cfi.fit_importance(values, target)

    seconds, result = timed(ours, repeats=3)
    Parallel(CORES)(map(delayed(repr), [CFI] * 2 * CORES))  # its workers start off the clock
    peers = {
        f"CFI, {regression.__name__}, n_jobs={n}": timed(partial(peer, regression, n), repeats)
        for regression, n in product([RidgeCV, LinearRegression], jobs)
    }
    get_reusable_executor(reuse=True).shutdown()
    quickest = min(peers, key=lambda label: peers[label][0])
    peer_seconds, theirs = peers[quickest]
    errors = [(result[n] - result["observed"]) ** 2 for n in ("prediction", "baseline_prediction")]
    rises = (errors[0] - errors[1]).mean(["model", "draw", "point"]).values
    difference = np.abs(rises - theirs).max() / theirs.max()
    times = f"{peer_seconds:.3g}", f"{seconds:.3g}", f"{peer_seconds / seconds:.1f}x", "5x"
    case = f"{name}, {FEATURES} features, {len(values):,} points"
    print_row(case, quickest, *times, result["route"].item(), f"{difference:.1%}")
    return difference <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1, help="times the number of points")
    scale = parser.parse_args().scale
    warnings.simplefilter("ignore", pi.PatchimpWarning)  # lean has few points for its channels
    times = "peer (s)", "Conditional (s)", "ratio", "target"
    print_header("case", "peer", *times, "route", "difference")
    forest_wide(scale)
    agreeing = [
        beside_cfi("linear model", LinearRegression(), scale, jobs=[1, CORES], repeats=3),
        beside_cfi("random forest", tables.random_forest(), scale, jobs=[CORES], repeats=1),
    ]
    lean(scale)
    if not all(agreeing):
        sys.exit("The answers differ from hidimstat's.")


if __name__ == "__main__":
    main()
