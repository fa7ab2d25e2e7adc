"""Intervals for the sampling of the test points: a jackknife over recipients and donors.

docs/intervals.md gives the method and its coverage.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.strata import Within
from patchimp._metrics import Fit, Jackknife, Metric, built_in_metrics
from patchimp._report.clusters import cluster_numbers, warn_if_few
from patchimp._report.predictions import SavedModel, by_feature, saved_models
from patchimp._report.selection import names


def check_interval(ci: Any, clusters: Within) -> None:
    """Check `ci`, and that `clusters` is not given in vain."""
    if ci is None and clusters is not None:
        raise PatchimpError("`clusters` only affects the intervals. Add ci=0.95, or leave it out.")
    if ci is not None and (not isinstance(ci, Real) or not 0 < float(ci) < 1):
        raise PatchimpError(f"`ci` must lie between 0 and 1, such as 0.95, not {ci!r}.")


def margins(result: xr.Dataset, ci: float, clusters: Within) -> np.ndarray:
    """Half the width of each feature's interval, in a result of one metric and one target."""
    from scipy.special import stdtrit

    metric, models = _built_in_metric(result), saved_models(result)
    _check_held_out(result)
    numbers = cluster_numbers(result, clusters)
    weights = models[0].weights
    pairs = [_pairs(result, index, model, metric) for index, model in enumerate(models)]
    used = np.zeros(len(numbers), bool)
    for of_model in pairs:
        used[of_model.rows] = used[of_model.donors] = True
    numbers = numbers.copy()
    numbers[used], labels = pd.factorize(numbers[used])
    count = len(labels)

    test_sets = [
        _TestSet(metric, {index: models[index] for index in group}, pairs[group[0]], numbers, count)
        for group in _equal_groups(pairs)
    ]
    observed = models[0].observed[used]
    present = observed == 1 if metric.name == "auc" else None
    warn_if_few(numbers[used], weights[used] * ~np.isnan(observed), present)
    variances, degrees = np.transpose(
        [_spread(test_sets, one, count) for one in by_feature(result)]
    )
    return stdtrit(degrees, (1 + float(ci)) / 2) * np.sqrt(variances) / len(models)


class _Pairs(NamedTuple):
    """A model's scored rows and their donors, as positions among the result's points."""

    rows: np.ndarray
    donors: np.ndarray  # (draw, row)
    observed: np.ndarray  # (row,), as the metric takes it
    weights: np.ndarray  # (row,)


class _TestSet:
    """Models that share their pairs, as seeds do. Each fold model is a test set of its own."""

    def __init__(
        self,
        metric: Metric,
        models: dict[int, SavedModel],
        pairs: _Pairs,
        numbers: np.ndarray,
        count: int,
    ) -> None:
        self.metric, self.models, self.rows = metric, models, pairs.rows
        draws = len(pairs.donors)
        observed, weights, recipient = (
            np.tile(values, draws) for values in (pairs.observed, pairs.weights, numbers[self.rows])
        )
        self.sample = Jackknife(observed, weights, recipient, numbers[pairs.donors.ravel()], count)
        if not self.sample.keeps_variation():
            raise PatchimpError(
                f"No interval is possible for {listing(model.name for model in models.values())}: "
                "without one of the clusters, too few points are left, or only one value or class "
                "of the target. Use smaller `clusters`, or score more points."
            )
        self.baseline = self.skill(
            {n: np.broadcast_to(m.baseline, (draws, *m.baseline.shape)) for n, m in models.items()}
        )

    def skill(self, predicted: Any) -> np.ndarray:
        """The models' total skill after each deletion, from each one's (draw, point[, label])."""
        total: Any = 0
        for number, model in self.models.items():
            raw = predicted[number].take(self.rows, axis=1)
            pooled = model.convert(raw.reshape(1, -1, *raw.shape[2:]), self.metric.in_model_space)
            total += self.metric.formula(Fit(self.sample, pooled))
        return total


def _spread(
    test_sets: Sequence[_TestSet], predicted: np.ndarray, count: int
) -> tuple[float, float]:
    """The variance of the sum of the models' importances, and its degrees of freedom."""
    without_cluster, counted_twice = np.zeros(count), 0.0
    for test_set in test_sets:
        change = test_set.skill(predicted) - test_set.baseline
        without_cluster += change[:count]
        # A pair across two clusters leaves with either, so its own noise is counted twice.
        counted_twice += _sum_of_squares(change[count:][test_set.sample.crossing])
    variance = (count - 1) / count * _sum_of_squares(without_cluster)
    return max(variance - counted_twice, variance / 2), _degrees_of_freedom(without_cluster)


def _degrees_of_freedom(values: np.ndarray) -> float:
    """Satterthwaite's: fewer than usual where a few clusters carry the variance."""
    count, variance = len(values), values.var()
    if variance == 0:
        return count - 1
    kurtosis = np.square(np.square(values - values.mean()) / variance).mean()
    return min(count - 1, 2 * count / (kurtosis - (count - 3) / (count - 1)))


def _sum_of_squares(values: np.ndarray) -> float:
    return values.var() * values.size if values.size else 0.0


def _pairs(result: xr.Dataset, index: int, model: SavedModel, metric: Metric) -> _Pairs:
    weights = model.weights
    rows = model.rows[weights[model.rows] > 0]
    donors = np.broadcast_to(rows, (result.sizes["draw"], len(rows)))  # as under a mean fill
    donor = result.variables.get("donor")
    if donor is not None and "draw" in donor.dims:
        labels = donor.isel(model=index).transpose("draw", "point").values[:, rows]
        positions = result.indexes["point"].get_indexer(pd.Index(labels.ravel()))
        donors = positions.reshape(labels.shape)
    model.check_baseline(metric)
    if donors.min() < 0:
        raise PatchimpError(
            "No valid interval is known where donors are not among the result's points. Either "
            "points were dropped from it (choose them with `rows` in the run instead), or "
            "`donors` named points that were not scored."
        )
    return _Pairs(rows, donors, model.truth(metric.in_model_space)[rows], weights[rows])


def _equal_groups(pairs: Sequence[_Pairs]) -> list[list[int]]:
    groups: list[list[int]] = []
    for index, own in enumerate(pairs):
        alike = (group for group in groups if all(map(np.array_equal, own, pairs[group[0]])))
        if group := next(alike, None):
            group.append(index)
        else:
            groups.append([index])
    return groups


def _built_in_metric(result: xr.Dataset) -> Metric:
    [name] = names(result, "metric")
    metrics = {metric.name: metric for metric in built_in_metrics(result.attrs["target_kind"])}
    if name not in metrics:
        raise PatchimpError(
            f"No valid interval is known for your own metric {name!r}. Pass `metric` as one of "
            f"{listing(metrics)}, or leave out `ci`."
        )
    return metrics[name]


def _check_held_out(result: xr.Dataset) -> None:
    in_sample = result["model"].values[result["n_in_sample"].values > 0]
    if in_sample.size:
        raise PatchimpError(
            f"No valid interval is known for in-sample scores (of {listing(in_sample)}), as "
            "training rows are not a fresh sample. Score held-out rows or fold "
            "models, or leave out `ci`."
        )
