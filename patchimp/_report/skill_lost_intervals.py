"""Intervals for the skill lost: a jackknife over recipients and donors.

docs/methods.md gives the method and its coverage.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._metrics.jackknife import Jackknife
from patchimp._metrics.kernels import Fit
from patchimp._report.clusters import Clustering, Clusters, too_few
from patchimp._report.ensembles import Ensemble, ensembles
from patchimp._report.margins import Deletions, check_each_once, check_held_out, degrees_of_freedom
from patchimp._report.points import is_whole
from patchimp._report.predictions import by_feature, metric_to_score, saved_models


def designs(
    results: Sequence[xr.Dataset], masks: Sequence[np.ndarray], clusters: Within, combine: str
) -> Deletions:
    """For each set of points, with each feature's predictions."""
    sources = [_Source(result) for result in results]
    known = Clusters(results[0], clusters)
    points = _with_donors(results[0], sources, known)
    found = [_design(_test_sets(sources, m, combine, points), known, len(points)) for m in masks]
    return found, zip(*map(by_feature, results), strict=True)


class _Source:
    """A result's models, and the labels of their donors."""

    def __init__(self, result: xr.Dataset) -> None:
        self.metric, self.models = metric_to_score(result, "An interval"), saved_models(result)
        self.is_whole = is_whole(result)
        check_held_out(result)
        for model in self.models:
            model.check_inverse(self.metric)
        donor = result.variables.get("donor")
        if donor is not None and "draw" in donor.dims:
            self.donors = donor.transpose("model", "draw", "point").values
        else:  # as under a mean fill
            shape = [result.sizes[name] for name in ("model", "draw", "point")]
            self.donors = np.broadcast_to(result["point"].values, shape)

    def roles(self, ensemble: Ensemble, points: pd.Index) -> np.ndarray:
        """The positions of each pair's recipient and then its donors, (role, draw, row)."""
        layers: list[np.ndarray] = []  # several only if pooled models gave a point other donors
        for number, places in ensemble.places.items():
            labels = self.donors[number][:, ensemble.rows[places]]
            own = points.get_indexer(pd.Index(labels.ravel())).reshape(labels.shape)
            for layer in layers:
                if ((layer[:, places] < 0) | (layer[:, places] == own)).all():
                    break
            else:
                layers.append(layer := np.full((len(own), len(ensemble.rows)), -1))
            layer[:, places] = own
        recipients = np.broadcast_to(ensemble.rows, layers[0].shape)
        return np.stack([recipients, *(np.where(own < 0, recipients, own) for own in layers)])


class _TestSet:
    """Ensembles that share their pairs, as seeds do. Each fold model is a test set of its own."""

    def __init__(self, ensemble: Ensemble, roles: np.ndarray) -> None:
        self.first, self.roles = ensemble, roles
        # Each is a source's number, its ensemble and a factor.
        self.terms: list[tuple[int, Ensemble, float]] = []

    def takes(self, ensemble: Ensemble, roles: np.ndarray) -> bool:
        own = self.roles, self.first.observed, self.first.weights
        return all(map(np.array_equal, own, (roles, ensemble.observed, ensemble.weights)))

    def jackknife(self, clusterings: Sequence[np.ndarray]) -> Jackknife:
        draws, roles = self.roles.shape[1], self.roles.reshape(len(self.roles), -1)
        observed, weights = np.tile(self.first.observed, draws), np.tile(self.first.weights, draws)
        return Jackknife(observed, weights, [(n.max() + 1, n[roles]) for n in clusterings])

    def survives(self, numbers: np.ndarray) -> bool:
        """Whether it can be scored without any one of these clusters."""
        sample = self.jackknife([numbers])
        enough = sample.keeps_variation() if self.first.needs_variation else sample.keeps_points()
        return bool(enough.all())


class _Design:
    """The deletions behind one interval."""

    def __init__(self, test_sets: list[_TestSet], clusterings: list[Clustering]) -> None:
        self.test_sets, self.clusterings = test_sets, clusterings
        self._ends = np.cumsum([one.size for one in clusterings])
        self._samples = [own.jackknife([one.numbers for one in clusterings]) for own in test_sets]
        self._baselines = [
            [
                _skill(sample, ensemble, ensemble.baseline(own.roles.shape[1]))
                for _, ensemble, _ in own.terms
            ]
            for own, sample in zip(test_sets, self._samples, strict=True)
        ]

    def spread(self, predicted: Sequence[np.ndarray]) -> list[tuple[float, float]]:
        """A feature's variance and degrees of freedom, under each clustering."""
        clusters = self._ends[-1]
        without_cluster, counted_again = np.zeros(clusters), np.zeros(len(self._ends))
        for own, sample, bases in zip(self.test_sets, self._samples, self._baselines, strict=True):
            change: Any = sum(
                factor
                * (_skill(sample, ensemble, ensemble.predicted(predicted[source])) - baseline)
                for (source, ensemble, factor), baseline in zip(own.terms, bases, strict=True)
            )
            without_cluster += change[:clusters]
            # A pair across two clusters leaves with either, so its own noise is counted twice.
            counted_again += [_sum_of_squares(change[clusters:], n) for n in sample.repeats]
        found = []
        for values, again in zip(
            np.split(without_cluster, self._ends), counted_again, strict=False
        ):
            variance = (len(values) - 1) * values.var()
            found.append((max(variance - again, variance / 2), degrees_of_freedom(values)))
        return found

    def doubt(self) -> str | None:
        """A warning, if the scored points lie in few of the finest clusters."""
        scored = [own.first for own in self.test_sets]
        rows, first = np.unique(
            np.concatenate([ensemble.rows for ensemble in scored]), return_index=True
        )
        observed, weights = np.hstack(
            [(ensemble.observed, ensemble.weights) for ensemble in scored]
        )[:, first]
        present = observed == 1 if scored[0].metric.name in ("auc", "tss") else None
        return too_few(self.clusterings[0].numbers[rows], weights, present)


def _with_donors(result: xr.Dataset, sources: Sequence[_Source], known: Clusters) -> pd.Index:
    """The labels of the result's points, and then of any donors that it does not hold."""
    check_each_once(result)
    points = result.indexes["point"]
    donors = np.concatenate(
        [
            pd.unique(source.donors[number][:, model.rows].ravel())
            for source in sources
            for number, model in enumerate(source.models)
        ]
    )
    outside = pd.Index(donors.astype(np.int64)).difference(points)
    if outside.size and all(source.is_whole for source in sources):
        raise PatchimpError(
            "No valid interval is known where `donors` names points that were not scored. Take "
            "donors from the scored rows, or leave out `ci`."
        )
    if outside.size and not known.are_single_points:
        raise PatchimpError(
            "An interval needs the donors' clusters too, and their points were dropped from this "
            "result. Mask them instead, as in result.where(result['x'] < 500), or pass the whole "
            "result and that condition as `by`."
        )
    return points.append(outside) if outside.size else points


def _test_sets(
    sources: Sequence[_Source], mask: np.ndarray, combine: str, points: pd.Index
) -> list[_TestSet]:
    """Their terms add up to the first source's importance, less any second's. Empty if none can."""
    test_sets: list[_TestSet] = []
    for number, source in enumerate(sources):
        scored = [
            p for p in ensembles(source.models, source.metric, mask, combine) if p.can_be_scored
        ]
        if not scored:
            return []
        for ensemble in scored:
            roles = source.roles(ensemble, points)
            test_set = next((own for own in test_sets if own.takes(ensemble, roles)), None)
            if test_set is None:
                test_sets.append(test_set := _TestSet(ensemble, roles))
            test_set.terms.append((number, ensemble, (-1) ** number / len(scored)))
    return test_sets


def _design(test_sets: list[_TestSet], known: Clusters, points: int) -> _Design | None:
    """None where there are too few points."""

    def allows(numbers: np.ndarray) -> bool:
        return all(own.survives(numbers) for own in test_sets)

    used = np.zeros(points, bool)
    for own in test_sets:
        used[own.roles] = True
    if not test_sets or not allows((finest := known.finest(used)).numbers):
        return None
    return _Design(test_sets, [finest, *known.spatial(used, allows)])


def _skill(sample: Jackknife, ensemble: Ensemble, predicted: np.ndarray) -> np.ndarray:
    """After each deletion, from (draw, row[, label])."""
    return ensemble.metric.formula(Fit(sample, predicted.reshape(1, -1, *predicted.shape[2:])))


def _sum_of_squares(values: np.ndarray, counts: np.ndarray) -> float:
    total = counts.sum()
    return np.square(values - values @ counts / total) @ counts if total else 0.0
