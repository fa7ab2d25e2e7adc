"""Simulated surveys, models of them, and their importance in the whole population."""

import os
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, softmax

import patchimp as pi
from patchimp._metrics.metric import built_in_metrics
from patchimp._metrics.scale import Scale
from patchimp._metrics.scorer import Scorer

DATA = Path(os.environ.get("PATCHIMP_DATA", Path(__file__).parents[2] / "shared" / "data"))
EDGEROI = DATA / "edgeroi" / "sites.csv"
FEATURES = ["strong", "weak", "spurious"]  # the model uses the last, and the truth does not
REGIONS = 4
WITHOUT_INTERVALS = ("boyce", "average_precision")
CELLS_ACROSS = 160  # of the grid that holds a smooth field
HIDDEN_UNITS = 30


@dataclass(frozen=True)
class Case:
    """A kind of survey, of models and of run. Its text seeds the samples."""

    target: str = "continuous"  # or skewed, binary, rare or multiclass
    linear: bool = True
    points: int = 300
    clusters: int | None = None
    weighted: bool = False
    seeds: int = 1
    folds: int = 1
    draws: int = 5
    fill: str = "permute"
    within: str | None = None
    declared: str = field(default="cluster", repr=False)  # what `summary` gets as `clusters`

    @property
    def kind(self):
        return {"skewed": "continuous", "rare": "binary"}.get(self.target, self.target)

    @property
    def transform(self):
        return "log" if self.target == "skewed" else None

    @property
    def metrics(self):
        """Those that have intervals, and are not mere copies of others."""
        metrics = [m for m in built_in_metrics(self.kind) if m.name not in WITHOUT_INTERVALS]
        return [metric for metric in metrics if self.transform or not metric.in_model_space]


@dataclass(frozen=True)
class Mapped(Case):
    """Points with coordinates, about which `summary` is told nothing."""

    layout: str = "uniform"  # or edgeroi
    reach: float = 0.0  # the range of smooth fields, as a share of the area's side
    fold_blocks: int | None = None  # along a side; without them, each fold is one strip


def signal(case, table, slopes):
    """Return a sum of the features, or of curved functions of them, with these slopes."""
    strong, weak, spurious = (np.asarray(table[name]) for name in FEATURES)
    if not case.linear:
        strong, weak = 1.3 * np.sin(1.5 * strong) + 0.4 * strong * np.tanh(weak), np.abs(weak) - 0.8
    return slopes[0] * strong + slopes[1] * weak + slopes[2] * spurious


def response(case, signal_values):
    """Return a model's output for a signal: a value, a logarithm or probabilities."""
    if case.kind == "continuous":
        return signal_values
    if case.kind == "binary":
        offset = 3 if case.target == "rare" else 0
        return expit(1.5 * signal_values - offset)
    return softmax(1.5 * np.outer(signal_values, [-1, 0, 1]), axis=1)


def draw_points(case, rng, cluster=None, fields=None):
    """Draw a table of points. Half of each feature's and of the error's variance is shared.

    That half comes from each point's ``cluster``, or else from (4, point) ``fields``.
    """
    if cluster is None and case.clusters:
        cluster = rng.integers(case.clusters, size=case.points)
    elif cluster is None:
        cluster = np.arange(case.points)
    size = len(cluster)
    of_points, of_clusters = rng.normal(size=(2, 4, size))
    shared = of_clusters[:, cluster] if fields is None else fields
    strong, other, spurious, error = (of_points + shared) / np.sqrt(2)
    region = cluster % REGIONS
    if case.within == "region":
        strong = 0.8 * strong + 0.5 * (region - 1.5)
    features = {"strong": strong, "weak": 0.4 * strong + 0.9 * other, "spurious": spurious}
    observed = _observed(case, signal(case, features, (1, 0.5, 0)), error)
    weight = np.ones(size)
    if case.weighted:
        weight = rng.lognormal(0, 0.5, size) * np.where(strong > 0, 2, 1)
    others = {"cluster": cluster, "region": region, "fold": cluster % case.folds, "weight": weight}
    return pd.DataFrame({**features, "observed": observed, **others})


def _observed(case, truth, error):
    """Return the target, from the true signal and a standard normal error at each point."""
    if case.kind == "continuous":
        noisy = truth + 0.7 * error
        return np.exp(noisy) if case.transform else noisy
    chances, uniform = response(case, truth), ndtr(error)
    if case.kind == "binary":
        return uniform < chances
    return (uniform[:, None] > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)


def smooth_fields(rng, count, reach):
    """Draw (field, column, row) fields on a unit square, with correlation exp(-(d / reach)²)."""
    root = _root_of_correlation(reach)
    return root @ rng.normal(size=(count, CELLS_ACROSS, CELLS_ACROSS)) @ root.T


@cache
def _root_of_correlation(reach):
    """Return a square root of the correlations along one side. The square's are their products."""
    places = (np.arange(CELLS_ACROSS) + 0.5) / CELLS_ACROSS
    correlation = np.exp(-np.square(np.subtract.outer(places, places) / reach))
    return np.linalg.cholesky(correlation + 1e-8 * np.eye(CELLS_ACROSS))


def squares_of(xy, across):
    """Return the column and the row of each (point, 2) place, in a grid over the unit square."""
    return (xy * across).astype(int).clip(0, across - 1).T


def values_at(fields, xy):
    """Return the (field, point) values of `smooth_fields` at some places."""
    column, row = squares_of(xy, CELLS_ACROSS)
    return fields[:, column, row]


class Area:
    """One landscape on a unit square: its smooth fields, if it has any, and its folds."""

    def __init__(self, case, rng):
        self.case = case
        self.fields = smooth_fields(rng, 4, case.reach) if case.reach else None
        self.fold_of_block = rng.permutation((case.fold_blocks or 1) ** 2) % case.folds

    def survey(self, rng):
        """Draw a sample of points, laid out as the case says."""
        case = self.case
        if case.layout == "edgeroi":
            return self._points_at(edgeroi_sites(), rng)
        if not case.clusters:
            return self._points_at(rng.random((case.points, 2)), rng)
        cluster = rng.integers(case.clusters, size=case.points)
        xy = rng.random((case.clusters, 2))[cluster] + rng.normal(0, 0.003, (case.points, 2))
        return self._points_at(xy, rng, cluster)

    def census(self, size, rng):
        """Draw many points from all over the area."""
        sides = edgeroi_sites().max(axis=0) if self.case.layout == "edgeroi" else 1
        return self._points_at(rng.random((size, 2)) * sides, rng)

    def _points_at(self, xy, rng, cluster=None):
        case = self.case
        fields = None if self.fields is None else values_at(self.fields, xy)
        points = draw_points(case, rng, np.arange(len(xy)) if cluster is None else cluster, fields)
        if case.fold_blocks:
            column, row = squares_of(xy, case.fold_blocks)
            fold = self.fold_of_block[column * case.fold_blocks + row]
        else:
            fold, _ = squares_of(xy, case.folds)
        quarter = (xy > 0.5) @ [1, 2]
        return points.assign(east=xy[:, 0], north=xy[:, 1], fold=fold, quarter=quarter)


@cache
def edgeroi_sites():
    """Return the survey's 359 profiles, as shares of the longer side of their area."""
    degrees = pd.read_csv(EDGEROI)[["LONGDA94", "LATGDA94"]].to_numpy()
    xy = (degrees - degrees.min(axis=0)) * [np.cos(np.radians(degrees[:, 1].mean())), 1]
    return xy / xy.max()


def fixed_models(case):
    """Return functions with somewhat wrong slopes, which differ between seeds."""
    spread = 0.1 if case.seeds > 1 else 0
    slopes_of_seeds = np.random.default_rng(0).normal((0.9, 0.55, 0.2), spread, (case.seeds, 3))

    def predict(slopes, table):
        return response(case, signal(case, table, slopes))

    return [partial(predict, slopes) for slopes in slopes_of_seeds]


def fold_models(case, points):
    """Return small networks, each with its last layer fitted to the other folds of a sample."""
    first_layer = np.random.default_rng(0).normal(0, 0.7, (4, HIDDEN_UNITS)).astype(np.float32)
    biases, weights = first_layer[0], first_layer[1:]

    def hidden(table):
        columns = np.column_stack([np.asarray(table[name], np.float32) for name in FEATURES])
        return np.tanh(columns @ weights + biases)

    def fitted(train):
        units, observed = hidden(train), train["observed"].to_numpy(float)
        aim = observed if case.kind == "continuous" else 3 * observed - 1.5
        last_layer = np.linalg.solve(units.T @ units + np.eye(HIDDEN_UNITS), units.T @ aim)
        return lambda table: response(case, hidden(table) @ last_layer)

    return [fitted(points[points["fold"] != fold]) for fold in range(case.folds)]


class Population:
    """So many points, each with an independent donor, that their importance is the true one."""

    def __init__(self, case, points):
        self.case, self.points = case, points
        rows = np.arange(len(points))
        # Independent points take turns by region, so these donors are of a point's own region.
        donors = rows ^ 1 if case.within == "cluster" else np.roll(rows, REGIONS)
        columns = {name: points[name].to_numpy() for name in FEATURES}
        self._tables = [columns]  # as they are, and then with each feature swapped
        for name in FEATURES:
            swapped = np.zeros(len(rows)) if case.fill == "mean" else columns[name][donors]
            self._tables.append(columns | {name: swapped})

    @classmethod
    def of_all_areas(cls, case, size):
        """Draw each point, or each pair that are each other's donors, from an area of its own."""
        rows = np.arange(size)
        cluster = rows // 2 if case.within == "cluster" else rows
        return cls(case, draw_points(case, np.random.default_rng(1), cluster))

    def importance(self, models, mask=True, pooled=False):
        """Return the (metric, feature) importance at the points in a mask."""
        skills = self._skills(models, self._tables, mask, pooled)
        lost = {
            metric.name: metric.lost(skill[0], skill[1:])
            for metric, skill in zip(self.case.metrics, skills, strict=True)
        }
        return pd.DataFrame(lost, FEATURES).T

    def baseline(self, models):
        """Return the skill with nothing swapped, by metric."""
        skills = self._skills(models, self._tables[:1], mask=True, pooled=False)
        return pd.Series(skills[:, 0], [metric.name for metric in self.case.metrics])

    def _skills(self, models, tables, mask, pooled):
        """Return the (metric, table) skill at the points in a mask.

        Fold models each predict their own fold. Seeds are scored apart, unless ``pooled``.
        """
        case = self.case
        if case.folds > 1:
            predicted = np.array([[self._by_fold(models, table) for table in tables]])
        else:
            predicted = np.array([list(map(predict, tables)) for predict in models])
        if pooled:
            predicted = predicted.mean(axis=0, keepdims=True)
        observed = self.points[["observed"]].to_numpy(float)
        weights = self.points["weight"].to_numpy() * mask
        score = Scorer(case.kind, case.metrics, observed, weights, Scale(case.transform))
        by_output = predicted.reshape(*predicted.shape[:3], -1)  # (seed, table, point, output)
        return score(by_output).mean(axis=(1, 3))

    def _by_fold(self, models, table):
        predicted, fold_of_point = np.empty(len(self.points)), self.points["fold"].to_numpy()
        for fold, predict in enumerate(models):
            in_fold = fold_of_point == fold
            predicted[in_fold] = predict({name: table[name][in_fold] for name in FEATURES})
        return predicted


def run(case, predictors, points, seed):
    """Return patchimp's result for some functions at a sample of points."""
    inputs = pi.Inputs(FEATURES, layout="table", fill=dict.fromkeys(FEATURES, 0.0))
    models = [
        pi.Model(
            predict,
            inputs,
            transform=case.transform,
            classes=[0, 1, 2] if case.kind == "multiclass" else None,
            rows={"fold": number % case.folds},
        )
        for number, predict in enumerate(predictors)
    ]
    method = pi.Permutation(draws=case.draws, within=case.within, fill=case.fill, seed=seed)
    data = pi.from_table(points, x="east", y="north") if "east" in points else points
    return pi.importance(models, data, method, target="observed", weights="weight")
