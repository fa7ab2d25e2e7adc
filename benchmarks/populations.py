"""Simulated surveys, models of them, and their importance in the whole population."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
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


@dataclass(frozen=True)
class Case:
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
    declared: str | None = field(default="cluster", repr=False)  # what `summary` is told

    @property
    def kind(self):
        return {"skewed": "continuous", "rare": "binary"}.get(self.target, self.target)

    @property
    def transform(self):
        return "log" if self.target == "skewed" else None

    @property
    def metrics(self):
        metrics = [m for m in built_in_metrics(self.kind) if m.name not in WITHOUT_INTERVALS]
        return [metric for metric in metrics if self.transform or not metric.in_model_space]


@dataclass(frozen=True)
class Mapped(Case):
    """Points with coordinates, about which `summary` is told nothing."""

    layout: str = "uniform"  # or edgeroi
    reach: float = 0.0  # the range of smooth fields, as a share of the area's side
    fold_blocks: int | None = None  # along a side; without them, each fold is one strip


def signal(case, table, slopes):
    strong, weak, spurious = (np.asarray(table[name]) for name in FEATURES)
    if not case.linear:
        strong, weak = 1.3 * np.sin(1.5 * strong) + 0.4 * strong * np.tanh(weak), np.abs(weak) - 0.8
    return slopes[0] * strong + slopes[1] * weak + slopes[2] * spurious


def response(case, value):
    """A model's output for a signal: a value, a logarithm or probabilities."""
    if case.kind == "continuous":
        return value
    if case.kind == "binary":
        return expit(1.5 * value - 3 * (case.target == "rare"))
    return softmax(1.5 * np.outer(value, [-1, 0, 1]), axis=1)


def draw_points(case, rng, cluster=None, fields=None):
    """In clusters of uneven size, half of each feature's and the error's variance is shared."""
    size = case.points if cluster is None else len(cluster)
    if cluster is None:
        cluster = rng.integers(case.clusters, size=size) if case.clusters else np.arange(size)
    own, shared = rng.normal(size=(2, 4, size))
    strong, other, spurious, error = (
        own + (shared[:, cluster] if fields is None else fields)
    ) / np.sqrt(2)
    region = cluster % REGIONS
    if case.within == "region":
        strong = 0.8 * strong + 0.5 * (region - 1.5)
    table = {"strong": strong, "weak": 0.4 * strong + 0.9 * other, "spurious": spurious}
    truth = signal(case, table, (1, 0.5, 0))
    if case.kind == "continuous":
        observed = truth + 0.7 * error
        observed = np.exp(observed) if case.transform else observed
    else:
        chances = response(case, truth).reshape(size, -1)
        if case.kind == "binary":
            observed = ndtr(error) < chances[:, 0]
        else:
            observed = (ndtr(error)[:, None] > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    weight = rng.lognormal(0, 0.5, size) * (1 + (strong > 0)) if case.weighted else np.ones(size)
    extras = {"cluster": cluster, "region": region, "fold": cluster % case.folds, "weight": weight}
    return pd.DataFrame({**table, "observed": observed, **extras})


def draw_mapped(case, rng):
    """Points on a unit square. Half of each variance is a cluster's, or a smooth field's."""
    cluster = rng.integers(case.clusters or 1, size=case.points)
    if case.layout == "edgeroi":
        xy = edgeroi_sites()
    elif case.clusters:
        xy = rng.random((case.clusters, 2))[cluster] + rng.normal(0, 0.003, (case.points, 2))
    else:
        xy = rng.random((case.points, 2))
    fields = None
    if case.reach:
        correlation = np.exp(-cdist(xy, xy, "sqeuclidean") / case.reach**2) + 1e-6 * np.eye(len(xy))
        fields = rng.normal(size=(4, len(xy))) @ np.linalg.cholesky(correlation).T
    points = draw_points(case, rng, cluster if case.clusters else np.arange(len(xy)), fields)
    if case.fold_blocks:
        column, row = (xy.clip(0, 0.999) * case.fold_blocks).astype(int).T
        fold = rng.permutation(case.fold_blocks**2)[column * case.fold_blocks + row] % case.folds
    else:
        fold = pd.qcut(xy[:, 0], case.folds, labels=False)
    quarter = (xy > np.median(xy, axis=0)) @ [1, 2]
    return points.assign(east=xy[:, 0], north=xy[:, 1], fold=fold, quarter=quarter)


@cache
def edgeroi_sites():
    """The survey's 359 profiles, as shares of the longer side of their area."""
    degrees = pd.read_csv(EDGEROI)[["LONGDA94", "LATGDA94"]].to_numpy()
    xy = (degrees - degrees.min(axis=0)) * [np.cos(np.radians(degrees[:, 1].mean())), 1]
    return xy / xy.max()


def fixed_models(case):
    """Models with somewhat wrong slopes, which differ between seeds."""
    spread = 0.1 * (case.seeds > 1)
    slopes = np.random.default_rng(0).normal((0.9, 0.55, 0.2), spread, (case.seeds, 3))
    return [lambda table, own=own: response(case, signal(case, table, own)) for own in slopes]


def fold_models(case, points):
    """Small networks, each with its last layer fitted to the other folds of this sample."""
    first = np.random.default_rng(0).normal(0, 0.7, (4, 30)).astype(np.float32)

    def hidden(table):
        if (units := getattr(table, "units", None)) is None:
            columns = np.column_stack([np.asarray(table[name], np.float32) for name in FEATURES])
            units = np.tanh(columns @ first[1:] + first[0])
        if isinstance(table, _Unchanging):
            table.units = units
        return units

    def fitted(train):
        units, observed = hidden(train), train["observed"].to_numpy(float)
        aim = observed if case.kind == "continuous" else 3 * observed - 1.5
        last = np.linalg.solve(units.T @ units + np.eye(30), units.T @ aim)
        return lambda table: response(case, hidden(table) @ last)

    return [fitted(points[points["fold"] != fold]) for fold in range(case.folds)]


class _Unchanging(dict):
    """A population's columns. The networks' first layer is fixed, and is kept with them."""


def population(case, size):
    """A function from models to their importance (metric, feature) on many fresh points."""
    rows, rng = np.arange(size), np.random.default_rng(1)
    if case.within == "cluster":
        points, donors = draw_points(case, rng, cluster=rows // 2), rows ^ 1
    else:  # independent points, which take turns by region
        points, donors = draw_points(case, rng, cluster=rows), np.roll(rows, REGIONS)
    observed, weights = points[["observed"]].to_numpy(float), points["weight"].to_numpy()
    tables = [points] + [
        points.assign(**{name: 0.0 if case.fill == "mean" else points[name].to_numpy()[donors]})
        for name in FEATURES
    ]

    tables = [_Unchanging(table.items()) for table in tables]

    def importance(models, where=None, pool=None):
        """`where` masks the points, and `pool` makes one model's predictions of all of theirs."""
        counted = weights if where is None else weights * where(points).to_numpy()
        score = Scorer(case.kind, case.metrics, observed, counted, Scale(case.transform))
        predicted = np.array([[predict(table) for table in tables] for predict in models])
        predicted = predicted if pool is None else pool(predicted)[None]
        skill = score(predicted.reshape(len(predicted), len(tables), size, -1)).mean(axis=(1, 3))
        lost = [m.lost(row[0], row[1:]) for m, row in zip(case.metrics, skill, strict=True)]
        return pd.DataFrame(lost, [metric.name for metric in case.metrics], FEATURES)

    return importance


def run(case, predictors, points, seed):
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
    if "east" in points:
        points = pi.from_table(points, x="east", y="north")
    return pi.importance(models, points, method, target="observed", weights="weight")
