"""Time Shapley values of table models to errors of 15% and 5%, beside shap and sage-importance.

    python -m benchmarks.shapley [forest] [function] [sage] [--scale 0.5]

Each tool is measured against its own limit, in whole calls without imports. The peers get every
core through worker processes that are already running, and the smallest background that reaches
the goal. The floor is the error that shap's default background of 100 rows would still leave.
The difference is between the two tools' means over their runs, each of which has its own error.
The forest is too deep for exact values to be quick. `benchmarks.trees` races the boosters.
"""

import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO

import numpy as np
from joblib import Parallel, delayed
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import patchimp as pi
from benchmarks.convergence import GOALS, Reached, relative_error, time_to_goal
from benchmarks.tables import TRAINING_ROWS, random_forest, sample
from benchmarks.timing import CORES, print_row, run_cases, timed

DRAWS = (2, 3, 4, 6, 8, 16, 32, 64)
BACKGROUNDS = (16, 32, 64, 128, 256, 512)
SEEDS, TRIAL_SEEDS, TRIAL_POINTS = 3, 10, 20
# Its default is 512. The same rows serve every run, so their error is not held against it.
SAGE_BACKGROUND = 16


def trained(model, features, points):
    model.fit(*sample(TRAINING_ROWS, features, "rmse", seed=0))
    if getattr(model, "n_jobs", None):
        model.set_params(n_jobs=1)  # the peer's own workers fill the cores
    return model, *sample(points, features, "rmse", seed=1)


def perceptron(points):
    network = MLPRegressor(hidden_layer_sizes=(128, 64), early_stopping=True, random_state=0)
    model, values, target = trained(make_pipeline(StandardScaler(), network), 20, points)
    return model.predict, values, target


def random_rows(values, size, seed):
    return values[np.random.default_rng([seed, size]).permutation(len(values))[:size]]


def ours(model, values, goal):
    def run(draws, seed):
        result = pi.importance(model, values, pi.Shapley(draws=draws, seed=seed), progress=False)
        return result["attribution"].values[0].T

    run(2, 0)
    return time_to_goal(run, DRAWS, goal, SEEDS)


def on_every_core(explain, values):
    parts = np.array_split(values, CORES)
    return np.concatenate(
        Parallel(CORES, max_nbytes=None)(delayed(explain)(part) for part in parts)
    )


def by_trees(model, background, seed, values):
    import shap

    masker = None if background is None else shap.maskers.Independent(background, len(background))
    with redirect_stderr(StringIO()):  # its progress bar
        return shap.TreeExplainer(model, masker).shap_values(values, check_additivity=False)


def by_permutations(predict, background, seed, values):
    import shap

    masker = shap.maskers.Independent(background, len(background))
    explainer = shap.PermutationExplainer(predict, masker, seed=seed)
    return explainer(values, max_evals=2 * values.shape[1] + 1, silent=True).values


def with_background(explain, model, values, goal):
    """The peer at its smallest background that is enough, and the floor of its default.

    One background serves all points, so its error varies much from run to run. It is measured
    with many seeds on a few points, and then a whole call is timed.
    """

    def run(size, seed):
        return explain(model, random_rows(values, size, seed), seed, values[:TRIAL_POINTS])

    _, size, error, explained = time_to_goal(run, BACKGROUNDS, goal, TRIAL_SEEDS)
    whole = partial(explain, model, random_rows(values, round(size), 0), 0)
    for _ in range(3):  # until each worker has imported and compiled
        on_every_core(whole, values[:CORES])
    seconds, _ = timed(lambda: on_every_core(whole, values))
    floor = min(error, goal) * np.sqrt(size / 100)  # as a size that fell short has been scaled up
    effort = f"{round(size)} background rows; floor about {floor:.0%}"
    return Reached(seconds, size, error, explained), effort


def tree_race(model, values, goal):
    theirs, effort = with_background(by_trees, model, values, goal)
    # The other mode is exact for its own limit. A part of the points shows whether it could win.
    explain, few = partial(by_trees, model, None, 0), max(len(values) // 25, 4 * CORES)
    start, _ = timed(partial(on_every_core, explain, values[:CORES]), 2)
    part, _ = timed(partial(on_every_core, explain, values[:few]), 2)
    seconds = start + (part - start) * (len(values) - CORES) / (few - CORES)
    if seconds < 2 * theirs.seconds:
        seconds, explained = timed(lambda: on_every_core(explain, values))
        if seconds < theirs.seconds:
            exact = Reached(seconds, 1, 0, explained)
            return "TreeExplainer, by paths", exact, "exact", ours(model, values, goal)
    effort += f"; by paths about {seconds:.2g} s"
    return "TreeExplainer, interventional", theirs, effort, ours(model, values, goal)


def forest(scale, goal):
    model, values, _ = trained(random_forest(), 170, round(1000 * scale))
    case = f"random forest, 200 trees, 170 features, {len(values):,} points"
    return case, *tree_race(model, values, goal)


def function(scale, goal):
    predict, values, _ = perceptron(round(1000 * scale))
    case = f"a perceptron as a function, 20 features, {len(values):,} points"
    theirs = with_background(by_permutations, predict, values, goal)
    return case, "PermutationExplainer", *theirs, ours(predict, values, goal)


def sage(scale, goal):
    """A global value needs few points, so here both tools take a sample of them."""
    import sage

    predict, values, target = perceptron(round(5000 * scale))

    def run(size, seed):
        rows, method = (
            random_rows(np.arange(len(values)), size, seed),
            pi.Shapley(draws=2, seed=seed),
        )
        result = pi.importance(predict, values[rows], method, target=target[rows], progress=False)
        return result["sage"].values[0].mean(axis=(1, 2))

    def peer(jobs, size, seed):
        imputer = sage.MarginalImputer(predict, values[:SAGE_BACKGROUND])
        with redirect_stdout(None):
            estimator = sage.PermutationEstimator(imputer, "mse", n_jobs=jobs, random_state=seed)
        options = {"n_permutations": size, "batch_size": min(size // jobs, 512), "bar": False}
        return estimator(values, target, detect_convergence=False, **options).values

    sizes, seeds = [2**power for power in range(7, 12)], TRIAL_SEEDS
    run(64, 0)  # to warm both up
    peer(CORES, 64, 0)
    theirs = min(time_to_goal(partial(peer, jobs), sizes, goal, seeds) for jobs in {1, CORES})
    effort = f"{theirs.effort:.0f} walks, {SAGE_BACKGROUND} background rows"
    by_patchimp = time_to_goal(run, sizes, goal, seeds)
    return "SAGE of the same function", "sage-importance", theirs, effort, by_patchimp


def report(race, scale):
    """Print a race's row for each goal, and fail if the two tools' answers differ."""
    for goal in GOALS:
        case, peer, theirs, effort, by_patchimp = race(scale, goal)
        difference = relative_error(by_patchimp.values[: len(theirs.values)], theirs.values)
        seconds = f"{theirs.seconds:.3g}", f"{by_patchimp.seconds:.3g}"
        ratios = f"{theirs.seconds / by_patchimp.seconds:.1f}x", "3x"
        efforts = effort, f"{by_patchimp.effort:.1f}"
        errors = f"{by_patchimp.error:.0%}", f"{difference:.0%}"
        print_row(case, f"{goal:.0%}", peer, *seconds, *ratios, *efforts, *errors)
        # A tool that fell short has its time scaled up, but its values are those that it reached.
        if difference > 1.5 * max(GOALS) and "by paths" not in peer:  # which has another limit
            sys.exit("The answers differ from the peer's.")


def main():
    cases = {race.__name__: partial(report, race) for race in (forest, function, sage)}
    times = "peer (s)", "patchimp (s)", "ratio", "target"
    efforts = "peer's effort", "draws or points"
    run_cases(__doc__, cases, ["case", "goal", "peer", *times, *efforts, "error", "difference"])


if __name__ == "__main__":
    from benchmarks import shapley as importable  # the workers find its functions by this name

    importable.main()
