"""Are spatial folds fair to a regional layer, and do their shared donors credit noise?

    python -m simulations.folds [--samples N] [--only regional|noise]

`regional` fits a linear model in each fold of a survey whose target is linear in its layers. It
gives the share of a regional layer's true importance that the default finds, beside that with
donors from a point's own fold, and how often the default intervals cover the importance that the
fitted models have in the sampled area.

`noise` trains a CNN in each fold until it knows its training rows by heart. A donor from another
fold is such a row, so swapping in its noise could do harm that fresh noise would not.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression
from threadpoolctl import threadpool_limits

import patchimp as pi
from benchmarks.timing import print_header, print_row
from simulations.populations import smooth_fields, squares_of, values_at

LEVEL = 0.95
FOLDS = 5
FOLD_SHAPES = ("25 blocks", "5 strips", "5 regions")
LAYERS = ["regional", "local", "unrelated"]
TRUE_SLOPES = np.array([2.0, 1.0, 0.0])
SURVEY, CENSUS = 500, 20_000  # points
CHANNELS = ["driver", "noise_1", "noise_2", "noise_3"]
PATCHES, WINDOW, TRAINING_STEPS = 200, 5, 120


class RegionalOutcome(NamedTuple):
    """Means over the samples."""

    share: float  # of the regional layer's true importance, by default
    share_within_folds: float
    coverage: np.ndarray  # for each layer


class NoiseOutcome(NamedTuple):
    """Means over the samples."""

    noise_credited: float  # the share of noise layers whose interval is above 0
    driver_credited: float
    training_rmse: float
    held_out_rmse: float


def draw_area(rng, size):
    """Draw the points of one landscape. Its regional layer is a trend and a broad field."""
    xy = rng.random((size, 2))
    angle = rng.uniform(0, 2 * np.pi)
    trend = np.sqrt(12) * (xy - 0.5) @ [np.cos(angle), np.sin(angle)]  # of variance 1
    [broad] = values_at(smooth_fields(rng, 1, reach=0.5), xy)
    fine = values_at(smooth_fields(rng, 3, reach=0.1), xy)
    local, unrelated, error = (fine + rng.normal(size=fine.shape)) / np.sqrt(2)
    layers = np.column_stack([0.9 * trend + 0.4 * broad, local, unrelated])
    table = pd.DataFrame(layers, columns=LAYERS)
    return table.assign(observed=layers @ TRUE_SLOPES + 0.7 * error, x=xy[:, 0], y=xy[:, 1])


def fold_of_places(shape, xy, rng):
    """Return the fold of each (point, 2) place. Regions are cut by the first `SURVEY` places."""
    column, row = squares_of(xy, FOLDS)
    if shape == "5 strips":
        return column
    if shape == "25 blocks":
        return (rng.permutation(FOLDS**2) % FOLDS)[column * FOLDS + row]
    return KMeans(FOLDS, random_state=0).fit(xy[:SURVEY]).predict(xy)


def rise_in_rmse(census, slopes, intercepts):
    """Return each layer's importance, where each point has (point, layer) slopes of its own."""
    layers = census[LAYERS].to_numpy()
    errors = (layers * slopes).sum(axis=1) + intercepts - census["observed"].to_numpy()
    changes = (np.roll(layers, 1, axis=0) - layers) * slopes  # the points are in no order
    swapped_errors = errors[:, None] + changes
    return np.sqrt(np.square(swapped_errors).mean(axis=0)) - np.sqrt(np.square(errors).mean())


def regional_outcome(shape, samples):
    """Fit and explain fold models of the right form, in many landscapes."""
    rng = np.random.default_rng(FOLD_SHAPES.index(shape))
    shares, shares_within, hits = [], [], []
    for seed in range(samples):
        area = draw_area(rng, SURVEY + CENSUS)
        area["fold"] = fold_of_places(shape, area[["x", "y"]].to_numpy(), rng)
        survey, census = area[:SURVEY], area[SURVEY:]
        fits, models = [], []
        for fold in range(FOLDS):
            train = (survey["fold"] != fold).to_numpy()
            fits.append(LinearRegression().fit(survey[LAYERS][train], survey["observed"][train]))
            models.append(pi.Model(fits[-1], train=train))
        store = pi.from_table(survey, target="observed", x="x", y="y")
        table = pi.summary(pi.permutation_importance(models, store, seed=seed), ci=LEVEL)
        within = pi.summary(pi.permutation_importance(models, store, within="fold", seed=seed))

        true_regional = rise_in_rmse(census, TRUE_SLOPES, 0)[0]
        shares.append(table.loc["regional", "importance"] / true_regional)
        shares_within.append(within.loc["regional", "importance"] / true_regional)
        slopes = np.array([fit.coef_ for fit in fits])[census["fold"]]
        intercepts = np.array([fit.intercept_ for fit in fits])[census["fold"]]
        of_fits = rise_in_rmse(census, slopes, intercepts)
        low, high = table.loc[LAYERS, ["ci_low", "ci_high"]].to_numpy().T
        hits.append((low <= of_fits) & (of_fits <= high))
    return RegionalOutcome(np.mean(shares), np.mean(shares_within), np.mean(hits, axis=0))


def overfitted_cnn(patches, target, seed):
    """Train a small CNN with nothing to hold it back. Return it and its training RMSE."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    torch.set_num_threads(1)
    convolution = nn.Conv2d(len(CHANNELS), 8, 3)
    dense = nn.Linear(8 * (WINDOW - 2) ** 2, 32)
    net = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), dense, nn.ReLU(), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    inputs, aims = torch.tensor(patches), torch.tensor(target[:, None])
    for _ in range(TRAINING_STEPS):
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(net(inputs), aims)
        loss.backward()
        optimiser.step()
    return net.eval(), loss.sqrt().item()


def noise_outcome(samples):
    """Train and explain overfitted CNNs in strips, on patches of which one layer matters."""
    rng = np.random.default_rng(0)
    outcomes = []
    for seed in range(samples):
        patches = rng.normal(size=(PATCHES, len(CHANNELS), WINDOW, WINDOW)).astype(np.float32)
        driver = patches[:, 0].mean(axis=(1, 2)) * WINDOW  # of variance 1
        target = (driver + rng.normal(0, 0.7, PATCHES)).astype(np.float32)
        xy = rng.random((PATCHES, 2))
        fold_of_point = fold_of_places("5 strips", xy, rng)
        models, training_errors = [], []
        for fold in range(FOLDS):
            train = fold_of_point != fold
            net, training_rmse = overfitted_cnn(patches[train], target[train], FOLDS * seed + fold)
            models.append(pi.Model(net, train=train))
            training_errors.append(training_rmse)
        store = pi.from_arrays(patches, channels=CHANNELS, target=target, x=xy[:, 0], y=xy[:, 1])
        result = pi.permutation_importance(models, store, seed=seed, accelerate=False)
        table = pi.summary(result, ci=LEVEL)
        is_credited = table["ci_low"] > 0
        credits = is_credited.drop("driver").mean(), is_credited["driver"]
        outcomes.append([*credits, np.mean(training_errors), table["baseline"].iloc[0]])
    return NoiseOutcome(*np.mean(outcomes, axis=0))


def print_regional(samples):
    print_header("folds", "share found", "within folds", f"coverage (%) of {', '.join(LAYERS)}")
    for shape in FOLD_SHAPES:
        share, share_within, coverage = regional_outcome(shape, samples)
        percentages = " ".join(f"{100 * of_layer:.1f}" for of_layer in coverage)
        print_row(shape, f"{share:.3f}", f"{share_within:.3f}", percentages)


def print_noise(samples):
    print_header("noise credited (%)", "driver credited (%)", "training RMSE", "held-out RMSE")
    noise, driver, training, held_out = noise_outcome(samples)
    print_row(f"{100 * noise:.1f}", f"{100 * driver:.1f}", f"{training:.3f}", f"{held_out:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, help="200 for regional, and 100 for noise")
    parser.add_argument("--only", choices=["regional", "noise"])
    arguments = parser.parse_args()
    # A fold within one region may show little skill of its own, as may an overfitted network.
    quiet = warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning)
    with quiet, threadpool_limits(1):  # such small fits only lose by threads
        if arguments.only != "noise":
            print_regional(arguments.samples or 200)
        if arguments.only != "regional":
            print_noise(arguments.samples or 100)


if __name__ == "__main__":
    main()
