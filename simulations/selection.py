"""Is the skill that `Selection` reports true, and does it keep the drivers?

    python -m simulations.selection [--samples N] [--trees N] [--cases WORD ...]

Five drivers act on the target, among 40 layers. The true skill is the R² on new points of a forest
that is fitted to the selected layers of all the sample's points, with the others dropped.
"""

import argparse
import sys
import zlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import r2_score

import patchimp as pi
from benchmarks.timing import print_header, print_row

DRIVERS = 5
FOLDS = 5
NEW_POINTS = 3000
LARGEST_BIAS = 0.04


@dataclass(frozen=True)
class Survey:
    """A way to simulate points. The drivers come first, and then their copies if they have any."""

    points: int = 300
    layers: int = 40
    signal: float = 0.8  # the share of the target's variance that the drivers explain
    has_copies: bool = False  # each driver has a layer with which it correlates by 0.95
    points_in_a_plot: int = 1  # a plot's points share 80% of the variance of every layer and error

    def draw(self, random, points):
        """Return a table of layers, the target, and the number and place of each point's plot."""
        plot = np.arange(points) // self.points_in_a_plot
        of_plots, of_points = random.normal(size=(2, points, self.layers + 1))
        values = np.sqrt(0.8) * of_plots[plot] + np.sqrt(0.2) * of_points
        layers, error = values[:, :-1], values[:, -1]
        drivers, copies = layers[:, :DRIVERS], layers[:, DRIVERS : 2 * DRIVERS]
        if self.has_copies:
            copies[:] = 0.95 * drivers + np.sqrt(1 - 0.95**2) * copies
        signal = drivers.sum(axis=1) / np.sqrt(DRIVERS)
        target = np.sqrt(self.signal) * signal + np.sqrt(1 - self.signal) * error
        places = random.uniform(0, 1e4, (points, 2))[plot]
        return pd.DataFrame(layers).add_prefix("layer "), target, plot, places

    def drivers_kept(self, is_selected):
        """Count the drivers that a mask of the layers keeps, or keeps the copy of."""
        is_kept = is_selected[:DRIVERS]
        if self.has_copies:
            is_kept = is_kept | is_selected[DRIVERS : 2 * DRIVERS]
        return is_kept.sum()


CASES = {
    "near-copies": Survey(has_copies=True),
    "near-copies, few points": Survey(points=200, has_copies=True),
    "clustered plots": Survey(points=400, points_in_a_plot=4),
    "weak signal": Survey(signal=0.3),
    "pure noise": Survey(signal=0),
}


def forest(trees):
    return RandomForestRegressor(trees, max_features=0.33, min_samples_leaf=5, random_state=0)


def select(table, target, fold, places, trees):
    """Fit a forest for each fold, and run `Selection` on them."""
    models = []
    for number in range(FOLDS):
        train = fold != number
        models.append(pi.Model(forest(trees).fit(table[train], target[train]), train=train))
    store = pi.from_table(table, target=target, x=places[:, 0], y=places[:, 1], crs=32633)
    return pi.importance(models, store, pi.Selection(), progress=False)


def true_skill(survey, random, table, target, is_selected, trees):
    """Return the R² on new points of a forest that is fitted to the selected layers."""
    new_table, new_target, _, _ = survey.draw(random, NEW_POINTS)
    fitted = forest(trees).fit(table.loc[:, is_selected], target)
    return r2_score(new_target, fitted.predict(new_table.loc[:, is_selected]))


def simulate(name, survey, samples, trees):
    """Print a case's row, and return by how much the reported skill is off on average."""
    outcomes = []
    for sample in range(samples):
        random = np.random.default_rng([zlib.crc32(name.encode()), sample])
        table, target, plot, places = survey.draw(random, survey.points)
        result = select(table, target, plot % FOLDS, places, trees).sel(metric="r2")
        is_selected = result["selected"].sel(feature=list(table)).values
        outcome = {
            "true": true_skill(survey, random, table, target, is_selected, trees),
            "reported": result["selected_skill"].item(),
            "best size": result["skill"].max().item(),
            "layers": is_selected.sum(),
            "drivers": survey.drivers_kept(is_selected),
        }
        outcomes.append(outcome)
    outcomes = pd.DataFrame(outcomes)
    means, errors = outcomes.mean(), outcomes["reported"] - outcomes["true"]
    print_row(
        name,
        *(f"{means[column]:.3f}" for column in ("true", "reported", "best size")),
        f"{errors.mean():+.3f} ± {errors.sem():.3f}",
        f"{means['layers']:.1f}",
        f"{means['drivers']:.1f}" if survey.signal else "",
    )
    return errors.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--trees", type=int, default=10)
    parser.add_argument("--cases", nargs="+", default=[""], metavar="WORD")
    options = parser.parse_args()

    skills = "true R²", "`selected_skill`", "best size's R²", "error"
    print_header("case", *skills, "layers kept", "drivers kept")
    biased = []
    for name, survey in CASES.items():
        if any(word in name for word in options.cases):
            error = simulate(name, survey, options.samples, options.trees)
            if abs(error) > LARGEST_BIAS:
                biased.append(name)
    if biased:
        sys.exit(f"The reported skill is off by more than {LARGEST_BIAS} in: {', '.join(biased)}")


if __name__ == "__main__":
    main()
