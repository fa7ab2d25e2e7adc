"""Time `Effects` beside PyALE and scikit-learn on forests, and beside a plain loop on a CNN.

    python -m benchmarks.effects [CASE ...] [--scale 0.1]

patchimp's time is one whole call for all features, with 20 bins. A peer is warmed up, timed on some
of the features and scaled up to all. PyALE gets every core, through the forest's own jobs or by
sharing out the features, whichever is quicker; scikit-learn gets them through those jobs. The loop
takes the best of three batch sizes. The difference is the largest between the curves, as a share of
the largest effect.
"""

import logging
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor

import patchimp as pi
from benchmarks import tables
from benchmarks.timing import CORES, RACE_COLUMNS, Race, import_everything, run_cases, timed

BINS = 20
TARGET = 3


def pyale(forest, table, names):
    from PyALE import ale

    logging.getLogger("PyALE._ALE_generic").setLevel(logging.WARNING)
    options = {"feature_type": "continuous", "grid_size": BINS, "include_CI": False, "plot": False}
    return [ale(table, forest, [name], **options)["eff"].to_numpy() for name in names]


def forest_and_table(rows, features, scale):
    """Return a fitted forest, and a table of other points to explain it at."""

    def sample(rows, seed):
        values, target = tables.sample(rows, features, "rmse", seed)
        return pd.DataFrame(values).add_prefix("x"), target

    forest = tables.random_forest().fit(*sample(tables.TRAINING_ROWS, seed=0))
    table, _ = sample(max(round(rows * scale), 200), seed=1)
    return forest, table


def on_a_forest(rows, features, scale):
    """Race accumulated local effects against PyALE."""
    forest, table = forest_and_table(rows, features, scale)
    names = list(table)[:40]
    import_everything()
    seconds, result = timed(partial(pi.importance, forest, table, pi.Effects(bins=BINS)))

    def shared_out(names):
        names_by_core = [names[core::CORES] for core in range(CORES)]
        return Parallel(CORES)(delayed(pyale)(forest, table, part) for part in names_by_core)

    forest.set_params(n_jobs=CORES)
    pyale(forest, table, names[:1])
    by_trees, expected = timed(partial(pyale, forest, table, names))
    forest.set_params(n_jobs=1)
    shared_out(names[:CORES])  # starting its worker processes is not held against it
    by_features, _ = timed(partial(shared_out, names))
    get_reusable_executor(reuse=True).shutdown()
    peer_seconds = min(by_trees, by_features) * features / len(names)
    case = f"effects: random forest, 200 trees, {features} features, {len(table):,} points"
    difference = _difference(result["effect"].values[0, : len(names)], np.array(expected))
    return Race(
        case, "PyALE", peer_seconds, seconds, TARGET, result["route"].item(), difference, 1e-6
    )


def effects_wide(scale):
    return on_a_forest(1000, 173, scale)


def effects_long(scale):
    return on_a_forest(5000, 20, scale)


def partial_dependence(scale):
    """Race partial dependence against scikit-learn's brute method, at the same edges."""
    from sklearn import inspection

    forest, table = forest_and_table(2000, 20, scale)
    names = list(table)[:5]
    import_everything()
    method = pi.Effects(kind="partial", bins=BINS)
    seconds, result = timed(partial(pi.importance, forest, table, method))

    def by_sklearn():
        curves = []
        for name in names:
            edges = {name: result["edge_value"].sel(feature=name).values}
            options = {"custom_values": edges, "method": "brute"}
            curves.append(inspection.partial_dependence(forest, table, [name], **options).average)
        return np.concatenate(curves)

    forest.set_params(n_jobs=CORES)
    seconds_for_some, expected = timed(by_sklearn)
    peer_seconds = seconds_for_some * table.shape[1] / len(names)
    case = f"partial dependence: random forest, 200 trees, 20 features, {len(table):,} points"
    difference = _difference(result["effect"].values[0, : len(names)], expected)
    route = result["route"].item()
    return Race(case, "scikit-learn, brute", peer_seconds, seconds, TARGET, route, difference, 1e-6)


def effects_lean(scale):
    import torch

    from benchmarks import architectures as nets
    from benchmarks.networks import PEER_FEATURES, Job

    design = nets.DESIGNS["lean"]
    net = nets.built(nets.TwoWindows, design)
    job = Job.of(512, design.channels, design.windows, scale)
    torch.set_num_threads(CORES)

    def ours():
        model = pi.Model(net, pi.Inputs(list(job.windows)))
        return pi.importance(model, pi.from_arrays(job.patches), pi.Effects(bins=BINS))

    import_everything()
    seconds, result = timed(ours)
    tensors, middle = list(map(torch.from_numpy, job.arrays())), job.patches.shape[2] // 2

    @torch.no_grad()
    def steps(feature, size):
        """Shift one channel in place, predict in batches, and put it back."""
        centre = job.patches[:, feature, middle, middle]
        edges = result["edge_value"].values[feature]
        edges = edges[~np.isnan(edges)]
        below, ends = (np.searchsorted(edges, centre) - 1).clip(0), []
        kept = [x[:, feature].clone() for x in tensors]
        for edge in (edges[below], edges[below + 1]):
            shift = torch.from_numpy(edge - centre).float()[:, None, None]
            for x, unshifted in zip(tensors, kept, strict=True):
                x[:, feature] = unshifted + shift
            ends.append(torch.cat([net(*[x[rows] for x in tensors]) for rows in job.batches(size)]))
        for x, unshifted in zip(tensors, kept, strict=True):
            x[:, feature] = unshifted
        return np.bincount(below, (ends[1] - ends[0]).ravel()) / np.bincount(below)

    def loop(size):
        return np.array([steps(feature, size) for feature in range(PEER_FEATURES)]).cumsum(axis=1)

    times = {size: timed(partial(loop, size), repeats=2) for size in (32, 128, 512)}
    size = min(times, key=lambda size: times[size][0])
    peer_seconds, expected = times[size][0] * design.channels / PEER_FEATURES, times[size][1]
    curves = result["effect"].values[0, :PEER_FEATURES]
    difference = _difference(curves[:, 1:] - curves[:, :1], expected)
    case, peer = f"effects: lean, {len(job.patches):,} points", f"loop, batches of {size}"
    return Race(case, peer, peer_seconds, seconds, TARGET, result["route"].item(), difference, 1e-2)


def _difference(curves, expected):
    return float(np.abs(curves - expected).max() / np.abs(expected).max())


CASES = [effects_wide, effects_long, effects_lean, partial_dependence]

if __name__ == "__main__":
    run_cases(__doc__, CASES, RACE_COLUMNS)
