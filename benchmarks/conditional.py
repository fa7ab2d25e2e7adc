"""Time `Conditional` beside `Permutation`, and beside hidimstat's CFI on a table.

    python -m benchmarks.conditional [CASE ...] [--scale 0.1]

Times are whole calls of five draws, with the fitting of the regressions, after a small call that
loads and compiles what each needs. No imputer that `simulations.conditional_imputers` tries lets
CFI pass all the ties that `Conditional` passes, so CFI is timed twice: with a linear imputer, and
with splines, which are the quickest of those that pass any curved tie. It takes its quickest
setting.

CFI has other donors, so the answers agree only up to shuffle noise. The difference is the largest
between the rises in squared error, as a share of the largest rise. It is checked for the linear
imputer, as these layers' ties are linear and splines on every layer explain much by chance.
"""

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
from benchmarks.timing import CORES, print_row, run_cases, timed
from simulations.conditional_imputers import IMPUTERS

DRAWS = 5
FEATURES = 100
TOLERANCE = 0.1
LINEAR = {"ridge": RidgeCV, "least squares": LinearRegression}
FLEXIBLE = {"splines": IMPUTERS["splines"]}


def beside_permutation(case, model, data, repeats, goal="at most 2", **options):
    """Print a row that sets `Conditional` against `Permutation`."""

    def call(method, rows=None):
        return pi.importance(model, data, method(draws=DRAWS), rows=rows, progress=False, **options)

    call(pi.Conditional, rows=range(64))
    plain_seconds, _ = timed(partial(call, pi.Permutation), repeats)
    seconds, result = timed(partial(call, pi.Conditional), repeats)
    times = f"{plain_seconds:.3g}", f"{seconds:.3g}", f"{seconds / plain_seconds:.2f} of its time"
    print_row(case, "Permutation", *times, goal, result["route"].item(), "")


def lean(scale):
    import torch

    from benchmarks import architectures as nets

    design = nets.DESIGNS["lean"]
    net = nets.built(nets.TwoWindows, design)
    patches = nets.random_patches(max(round(512 * scale), 200), design.channels, 15)
    with torch.no_grad():
        target = net(*(torch.tensor(crop) for crop in nets.crops(patches, design.windows)))
    store = pi.from_arrays(patches, target=target.numpy().ravel())
    model = pi.Model(net, pi.Inputs(list(design.windows)))
    beside_permutation(f"lean, {len(patches):,} points", model, store, repeats=1)


def forest_wide(scale):
    table, target = tables.sample(max(round(1000 * scale), 200), 173, "rmse", seed=1)
    forest = tables.random_forest().fit(*tables.sample(tables.TRAINING_ROWS, 173, "rmse", seed=0))
    case = f"random forest, 173 features, {len(table):,} points"
    beside_permutation(case, forest.set_params(n_jobs=1), table, repeats=3, target=target)


def all_curved(scale):
    """Time the worst case for the screening: 160 of 170 layers have several curved ties each."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(max(round(4000 * scale), 400), 170))
    for column in range(10, 170):
        first, second, third = table[:, rng.choice(10, 3, replace=False)].T
        mean = first + first**2 / 2 + np.cos(2 * second) + second * third / 2
        table[:, column] = mean + 0.4 * np.exp(0.3 * third) * table[:, column]
    target = table[:, :10].sum(axis=1) + rng.normal(size=len(table))
    model = LinearRegression().fit(table, target)
    case = f"linear model, 170 features with curved ties, {len(table):,} points"
    beside_permutation(case, model, table, repeats=1, goal="", target=target)


def correlated(rows, seed):
    """Return a table in which each column follows the one before it, and a linear target."""
    table, _ = tables.sample(rows, FEATURES, "rmse", seed)
    table[:, 1:] += 0.7 * table[:, :-1]
    noise = np.random.default_rng([seed, 1]).normal(size=rows)
    return table, table[:, :10] @ np.linspace(2, 0.2, 10) + noise


def quickest_cfi(model, table, target, imputers, jobs, repeats):
    """Return the label, seconds and importances of CFI's quickest imputer and number of jobs."""
    from hidimstat import CFI

    def call(imputer, n_jobs):
        options = {"feature_types": "continuous", "n_jobs": n_jobs, "random_state": 0}
        cfi = CFI(model, n_permutations=DRAWS, imputation_model_continuous=imputer(), **options)
        return cfi.fit_importance(table, target)

    # Its workers start, and import it, off the clock.
    Parallel(CORES)(delayed(repr)(CFI) for _ in range(2 * CORES))
    runs = []
    for name, n_jobs in product(imputers, jobs):
        seconds, importances = timed(partial(call, imputers[name], n_jobs), repeats)
        runs.append((f"CFI, {name}, n_jobs={n_jobs}", seconds, importances))
    get_reusable_executor(reuse=True).shutdown()
    return min(runs, key=lambda run: run[1])


def beside_cfi(name, model, scale, jobs, repeats):
    """Print a row for each kind of imputer, and fail if the linear one's answers differ."""
    table, target = correlated(max(round(2000 * scale), 600), seed=1)
    model.fit(*correlated(tables.TRAINING_ROWS, seed=0))
    if hasattr(model, "n_jobs"):
        model.set_params(n_jobs=1)  # the peer's own jobs fill the cores

    method = pi.Conditional(draws=DRAWS)
    call = partial(pi.importance, model, table, method, target=target, progress=False)
    seconds, result = timed(call, repeats=3)
    drawn_errors = (result["prediction"] - result["observed"]) ** 2
    baseline_errors = (result["baseline_prediction"] - result["observed"]) ** 2
    rises = (drawn_errors - baseline_errors).mean(["model", "draw", "point"]).values

    def race(imputers, jobs, repeats, goal):
        peer, peer_seconds, peer_rises = quickest_cfi(model, table, target, imputers, jobs, repeats)
        difference = np.abs(rises - peer_rises).max() / peer_rises.max()
        case = f"{name}, {FEATURES} features, {len(table):,} points"
        times = f"{peer_seconds:.3g}", f"{seconds:.3g}", f"{peer_seconds / seconds:.1f}x"
        print_row(case, peer, *times, goal, result["route"].item(), f"{difference:.1%}")
        return difference

    difference = race(LINEAR, jobs, repeats, goal="")
    race(FLEXIBLE, [CORES], repeats=1, goal="2x")
    if not difference <= TOLERANCE:
        sys.exit("The answers differ from hidimstat's.")


def cfi_linear(scale):
    beside_cfi("linear model", LinearRegression(), scale, jobs=[1, CORES], repeats=3)


def cfi_forest(scale):
    beside_cfi("random forest", tables.random_forest(), scale, jobs=[CORES], repeats=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pi.PatchimpWarning)  # lean has few points for its channels
    columns = (
        "case",
        "peer",
        "peer (s)",
        "Conditional (s)",
        "ratio",
        "target",
        "route",
        "difference",
    )
    run_cases(__doc__, [forest_wide, all_curved, cfi_linear, cfi_forest, lean], columns)
