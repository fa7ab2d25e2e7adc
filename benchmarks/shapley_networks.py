"""How soon do Shapley values of trained networks come within 15% and 5% of their limit?

    python -m benchmarks.shapley_networks [CASE ...] [--scale 0.5]

patchimp's time is one whole call on all the points. A peer has every core, all the points as its
background, and the quickest of a few batch sizes. It explains some of the points, and its time
is scaled up to all, without its set-up. The difference between the two tools' values is in units
of what their sampling errors alone would make it, so it is about 1 if they have the same limit.
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import shap
import torch
from captum.attr import ShapleyValueSampling
from scipy.ndimage import gaussian_filter
from torch import nn

import patchimp as pi
from benchmarks import architectures as nets
from benchmarks.convergence import GOALS, time_to_goal
from benchmarks.timing import CORES, import_everything, print_row, run_cases, timed
from tests.small_cnn import trained

TRAINING_POINTS = 2_000
PEER_POINTS = 128
DRAWS = (2, 4, 8, 16, 32)


def two_convolutions(channels):
    """For 7x7 patches."""
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 1),
    )


# The network, its channels, its window, the points to explain, and the least ratios.
CASES = {
    "many": (two_convolutions, 170, 7, 600, {"swaps": 15, "gradients": 6}),
    "few": (two_convolutions, 19, 7, 2_000, {"swaps": 5, "gradients": 3}),
    "untuned": (nets.plain_stack, 30, 17, 500, {"swaps": 1, "gradients": 1}),
}


def landscape(points, channels, window):
    """Smooth layers that are correlated through a dozen factors, and a target made of a few."""
    rng = np.random.default_rng(0)
    factors = nets.random_patches(points, 12 + channels, window)
    factors = gaussian_filter(factors, 1, axes=(2, 3))
    loadings = rng.standard_normal((channels, 12), np.float32) / 12**0.5
    patches = np.einsum("cf,pfyx->pcyx", loadings, factors[:, :12]) + 0.6 * factors[:, 12:]
    patches = np.ascontiguousarray(patches / patches.std(axis=(0, 2, 3), keepdims=True))
    a, b, c, d, e, f = patches[:, :6].mean(axis=(2, 3)).T
    target = a + np.tanh(2 * b) + 0.5 * c * d + np.maximum(e, f) + 0.5 * rng.standard_normal(points)
    return patches, ((target - target.mean()) / target.std()).astype(np.float32)


def trained_case(name, scale):
    build, channels, window, points, _ = CASES[name]
    points = max(round(points * scale), PEER_POINTS)
    patches, target = landscape(TRAINING_POINTS + points, channels, window)
    seen = slice(TRAINING_POINTS)
    net = trained(partial(build, channels), [patches[seen]], target[seen, None], epochs=10)
    return net.requires_grad_(False), patches[TRAINING_POINTS:]


def ours(net, patches, estimator, draws, seed):
    method = pi.Shapley(draws=draws, estimator=estimator, seed=seed)
    result = pi.importance(net, pi.from_arrays(patches), method, progress=False)
    return result["attribution"].values[0].T


def captum(net, x, batch):
    """Each walk has a new order, and a new donor for each point."""
    rows, per_call = batch
    explainer, mask = ShapleyValueSampling(net), torch.arange(x.shape[1])[None, :, None, None]
    options = {"feature_mask": mask, "n_samples": 1, "perturbations_per_eval": per_call}

    def walk(points):
        donors = x[torch.randint(len(x), (len(points),))]
        return explainer.attribute(points, donors, target=0, **options)[..., 0, 0]

    def run(walks, seed):
        torch.manual_seed(seed)
        totals = [sum(walk(part) for _ in range(walks)) for part in x[:PEER_POINTS].split(rows)]
        return torch.cat(totals).numpy() / walks

    return run


def gradient_explainer(net, x, batch):
    explain = partial(shap.GradientExplainer(net, x, batch_size=batch).shap_values, x[:PEER_POINTS])
    return lambda samples, seed: explain(samples, rseed=seed).sum(axis=(2, 3, 4))


# The peer, its batches, the effort at which they are compared, and the efforts that it makes.
PEERS = {
    "swaps": ("Captum", captum, [(32, 1), (32, 4), (128, 1), (128, 4)], 1, [8]),
    "gradients": ("GradientExplainer", gradient_explainer, [32, 256], 64, [32, 64, 128, 256]),
}


def race(net, patches, estimator, goal):
    """Our time and the peer's, and how far apart the values are."""
    _, peer, batches, trial, efforts = PEERS[estimator]
    torch.set_num_threads(CORES)
    runs = [peer(net, torch.from_numpy(patches), batch) for batch in batches]
    quickest = min(runs, key=lambda run: timed(partial(run, trial, 0))[0])
    theirs = time_to_goal(quickest, efforts, goal)
    by_patchimp = time_to_goal(partial(ours, net, patches, estimator), DRAWS, goal)
    values = by_patchimp.values[:PEER_POINTS]
    # Each is the mean of two runs, of which ours were at the goal or better.
    noise = np.sqrt((theirs.error**2 + by_patchimp.error**2) / 2) * np.linalg.norm(values)
    difference = np.linalg.norm(theirs.values - values) / noise
    return (
        by_patchimp,
        theirs._replace(seconds=theirs.seconds * len(patches) / PEER_POINTS),
        difference,
    )


def race_estimators(name, scale):
    """Print a row for each estimator and goal of a case, and fail if any differs from its peer."""
    import_everything()
    net, patches = trained_case(name, scale)
    case = f"{name}: {patches.shape[1]} channels, {len(patches):,} points"
    differences = []
    for (estimator, least), goal in product(CASES[name][-1].items(), GOALS):
        by_patchimp, theirs, difference = race(net, patches, estimator, goal)
        times = theirs.effort, theirs.seconds, by_patchimp.effort, by_patchimp.seconds
        ratios = f"{theirs.seconds / by_patchimp.seconds:.1f}x", f"{least}x", f"{difference:.2f}"
        labels = case, estimator, f"{goal:.0%}", PEERS[estimator][0]
        print_row(*labels, *(f"{time:.3g}" for time in times), *ratios)
        differences.append(difference)
    if max(differences) > 1.5:
        sys.exit("The values differ from a peer's by more than sampling explains.")


if __name__ == "__main__":
    efforts = "its effort", "its time (s)", "our draws", "our time (s)"
    columns = "case", "estimator", "goal", "peer", *efforts, "ratio", "target", "difference"
    run_cases(__doc__, {name: partial(race_estimators, name) for name in CASES}, columns)
