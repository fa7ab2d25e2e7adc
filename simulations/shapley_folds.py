"""Are Shapley values right under spatial folds, and do their intervals cover?

    python -m simulations.shapley_folds [--samples 200] [--only shap|coverage]

`shap` fits a forest in each of five regions, and compares every point's values with those of shap's
TreeExplainer, given the point's own model and all the points as its background.

`coverage` fits a regression with an interaction in each fold of many surveys. It gives how often
the default intervals cover the mean absolute attribution and the SAGE that the fitted models have
in the sampled area. The points are drawn independently, so clusters="locations" is tried too, as
the sharper check.
"""

import argparse
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
from sklearn.ensemble import RandomForestRegressor

import patchimp as pi
from benchmarks.convergence import relative_error
from benchmarks.timing import print_header, print_row
from simulations.folds import CENSUS, FOLD_SHAPES, FOLDS, LAYERS, SURVEY, draw_area, fold_of_places
from tests.methods.shapley.enumeration import shapley_values

INPUTS = pi.Inputs(LAYERS, layout="table")


def area_in_folds(random, shape, size):
    """Draw a landscape in which the regional and the local layer also act together."""
    area = draw_area(random, size)
    area["observed"] += 0.5 * area["regional"] * area["local"]
    return area.assign(fold=fold_of_places(shape, area[["x", "y"]].to_numpy(), random))


def errors_against_shap():
    """Return the relative error of a forest's values: by its trees, and as a plain function."""
    import shap

    survey = area_in_folds(np.random.default_rng(0), "5 regions", SURVEY)
    layers = survey[LAYERS]
    by_shap, forests, trains = np.empty(layers.shape), [], []
    for fold in range(FOLDS):
        train = (survey["fold"] != fold).to_numpy()
        forest = RandomForestRegressor(20, min_samples_leaf=3, random_state=fold)
        forests.append(forest.fit(layers[train], survey["observed"][train]))
        trains.append(train)
        explainer = shap.TreeExplainer(forest, shap.maskers.Independent(layers, len(layers)))
        by_shap[~train] = explainer.shap_values(layers[~train], check_additivity=False)

    errors = []
    for accelerate in (True, False):
        models = [
            pi.Model(forest, train=train) for forest, train in zip(forests, trains, strict=True)
        ]
        result = pi.importance(models, survey, pi.Shapley(), accelerate=accelerate, progress=False)
        errors.append(relative_error(pi.to_explanation(result).values, by_shap))
    return errors


def regression_terms(table):
    """Return the (point, term) constant, the three layers, and the product of the first two."""
    layers = table[LAYERS].to_numpy()
    return np.column_stack([np.ones(len(layers)), layers, layers[:, 0] * layers[:, 1]])


def predict(coefficients, table):
    return regression_terms(table) @ coefficients


def true_importances(census, coefficients):
    """Return each layer's mean absolute value and SAGE, given (point, term) coefficients."""
    terms = regression_terms(census)
    mean_terms = terms.mean(axis=0)
    by_coalition = []  # each point's mean prediction, when it keeps just these layers
    for coalition in range(2 ** len(LAYERS)):
        is_kept = [bool(coalition >> layer & 1) for layer in range(len(LAYERS))]
        expected = np.where([True, *is_kept, False], terms, mean_terms)
        if is_kept[0] or is_kept[1]:
            expected[:, -1] = expected[:, 1] * expected[:, 2]
        by_coalition.append((expected * coefficients).sum(axis=1))
    means = np.array(by_coalition)
    losses = np.square(census["observed"].to_numpy() - means)
    return {
        "attribution": np.abs(shapley_values(means)).mean(axis=1),
        "mse": shapley_values(-losses).mean(axis=1),
    }


def coverage(shape, samples):
    """Return, by metric and clusters, the share of the 95% intervals that cover for each layer."""
    random = np.random.default_rng(FOLD_SHAPES.index(shape))
    hits = defaultdict(list)
    for seed in range(samples):
        area = area_in_folds(random, shape, SURVEY + CENSUS)
        survey, census = area[:SURVEY], area[SURVEY:]
        fits, models = [], []
        for fold in range(FOLDS):
            train = (survey["fold"] != fold).to_numpy()
            fit, *_ = np.linalg.lstsq(regression_terms(survey[train]), survey["observed"][train])
            fits.append(fit)
            models.append(pi.Model(partial(predict, fit), INPUTS, train=train))
        store = pi.from_table(survey, target="observed", x="x", y="y")
        result = pi.importance(models, store, pi.Shapley(seed=seed), progress=False)
        for metric, truth in true_importances(census, np.array(fits)[census["fold"]]).items():
            for clusters in ("auto", "locations"):
                table = pi.summary(result, metric=metric, ci=0.95, clusters=clusters).loc[LAYERS]
                is_covered = (table["ci_low"] <= truth) & (truth <= table["ci_high"])
                hits[metric, clusters].append(is_covered)
    return {report: np.mean(by_sample, axis=0) for report, by_sample in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--only", choices=["shap", "coverage"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", pi.PatchimpWarning)
    if options.only != "coverage":
        print_header("error against shap, by the trees", "by 8 draws")
        print_row(*(f"{error:.1%}" for error in errors_against_shap()))
    if options.only != "shap":
        print_header("folds", "metric", "clusters", f"coverage (%) of {', '.join(LAYERS)}")
        for shape in FOLD_SHAPES:
            for report, shares in coverage(shape, options.samples).items():
                print_row(shape, *report, " ".join(f"{100 * share:.0f}" for share in shares))


if __name__ == "__main__":
    main()
