"""Time `Interactions` beside a tuned loop over the same pairs.

    python -m benchmarks.interactions [forest] [lean] [--scale 0.5] [--one-core]

patchimp's time is one whole call, with its first pass over all the layers. The loop is told which
pairs to measure. It swaps in place, reuses the single swaps, and has every core and the batch size
that suits it best. It is timed on a few swaps and scaled up. The difference is the largest between
the two tools' departures for one pair, as a share of the predictions' standard deviation.
With `--one-core` both get one thread, and processor time is taken, which suits a busy machine.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import dask
import numpy as np
from sklearn.ensemble import RandomForestRegressor

import patchimp as pi
from benchmarks.timing import CORES, import_everything, print_row, run_cases

METHOD = pi.Interactions()
PLANTED = [(0, 1), (2, 3), (4, 5)]
TOLERANCE = 1e-3


class Case(NamedTuple):
    model: object
    data: object
    predict: Callable  # takes a batch of each array
    arrays: list[np.ndarray]  # each is (point, layer, ...)
    batch_sizes: list[int]  # that the loop tries
    goal: float


def forest(scale, cores):
    """A forest on 170 layers. The planted pairs have main effects, or it could not learn them."""
    rng = np.random.default_rng(0)
    train, values = (
        rng.normal(size=(rows, 170)).astype(np.float32) for rows in (3000, round(5000 * scale))
    )
    target = train[:, :10] @ np.linspace(1, 0.2, 10) + rng.normal(0, 0.5, len(train))
    target += sum(train[:, first] * train[:, second] for first, second in PLANTED)
    trees = RandomForestRegressor(100, max_features=1 / 3, n_jobs=cores, random_state=0)
    trees.fit(train, target)
    return Case(trees, values, trees.predict, [values], [2048, 8192, 10**9], goal=5)


def lean(scale, cores):
    import torch

    from benchmarks import architectures as nets

    torch.set_num_threads(cores)
    design = nets.DESIGNS["lean"]
    net = nets.built(nets.TwoWindows, design)
    patches = nets.random_patches(round(512 * scale), design.channels, max(design.windows))

    def predict(*batches):
        with torch.inference_mode():
            return net(*map(torch.from_numpy, batches)).numpy()[:, 0]

    model = pi.Model(net, pi.Inputs(list(design.windows)))
    arrays = [crop.copy() for crop in nets.crops(patches, design.windows)]
    return Case(model, pi.from_arrays(patches), predict, arrays, [16, 32, 64, 256], goal=2)


def loop(case, stacked, donors, swaps, size):
    """Return (swap, draw, point) predictions. ``stacked`` holds the arrays once for each draw."""
    outputs = []
    for layers in swaps:
        for rows, array in zip(stacked, case.arrays, strict=True):
            rows[:, layers] = array[:, layers][donors.ravel()]
        for start in range(0, donors.size, size):
            outputs.append(case.predict(*(rows[start : start + size] for rows in stacked)))
        for rows, array in zip(stacked, case.arrays, strict=True):
            rows[:, layers] = np.concatenate([array[:, layers]] * len(donors))
    return np.concatenate(outputs).reshape(len(swaps), *donors.shape)


def race(build, scale, one_core):
    clock = time.process_time if one_core else time.perf_counter

    def timed(call):
        start = clock()
        value = call()
        return clock() - start, value

    case = build(scale, 1 if one_core else CORES)
    import_everything()
    with dask.config.set({"scheduler": "synchronous"} if one_core else {}):
        seconds, result = timed(partial(pi.importance, case.model, case.data, METHOD))
    leaders = pi.summary(result).head(len(PLANTED))

    pair = leaders.iloc[0][["first", "second"]].tolist()
    first, second = result.indexes["screened"].get_indexer(pair)
    donors = result["donor"].values[0]
    stacked = [np.concatenate([array] * len(donors)) for array in case.arrays]
    swapped = partial(loop, case, stacked, donors)
    size = min(case.batch_sizes, key=lambda size: timed(partial(swapped, [[first]], size))[0])
    swaps = [[first], [second], [first, second]]
    loop_seconds, (one, other, both) = timed(partial(swapped, swaps, size))
    loop_seconds *= METHOD.top * (METHOD.top + 1) / 2 / len(swaps)

    baseline = case.predict(*case.arrays)
    departures = result["departure"].sel(feature=pair[0], partner=pair[1]).values[0]
    difference = np.abs(baseline - one - other + both - departures).max() / baseline.std()
    print_row(
        f"{build.__name__}, {len(baseline):,} points",
        f"{loop_seconds:.3g}",
        f"{seconds:.3g}",
        f"{loop_seconds / seconds:.1f}x",
        f"{case.goal}x",
        result["route"].item(),
        f"{difference:.0e}",
        ", ".join(leaders.index),
    )
    if not difference <= TOLERANCE:
        sys.exit("The answers differ from the loop's.")


if __name__ == "__main__":
    cases = {"forest": partial(race, forest), "lean": partial(race, lean)}
    times = "loop (s)", "patchimp (s)", "ratio", "goal"
    columns = "case", *times, "route", "difference", "leading pairs"
    run_cases(__doc__, cases, columns, options={"--one-core": {"action": "store_true"}})
