"""The intervals of docs/methods.md the slow way: peers score what each deletion leaves."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn import metrics


def concordance(observed, predicted, sample_weight):
    covariances = np.cov(observed, predicted, aweights=sample_weight, bias=True)
    bias = np.average(observed - predicted, weights=sample_weight)
    return 2 * covariances[0, 1] / (np.trace(covariances) + bias**2)


def best_tss(observed, predicted, sample_weight):
    false_alarms, hits, _ = metrics.roc_curve(observed, predicted, sample_weight=sample_weight)
    return (hits - false_alarms).max()


def accuracy(observed, chances, sample_weight):
    return metrics.accuracy_score(observed, chances.argmax(axis=1), sample_weight=sample_weight)


def of_logarithms(peer):
    return lambda *values, sample_weight: peer(*np.log(values), sample_weight=sample_weight)


PEERS = {
    "ccc": concordance,
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "r2": metrics.r2_score,
    "rmse_transform": of_logarithms(metrics.root_mean_squared_error),
    "ccc_transform": of_logarithms(concordance),
    "r2_transform": of_logarithms(metrics.r2_score),
    "auc": metrics.roc_auc_score,
    "log_loss": metrics.log_loss,
    "brier": metrics.brier_score_loss,
    "tss": best_tss,
    "average_precision": metrics.average_precision_score,
    "accuracy": accuracy,
}


class StandardError(NamedTuple):
    size: float
    freedom: float

    def margin(self, ci=0.95):
        return stats.t.ppf((1 + ci) / 2, self.freedom) * self.size


def standard_error(without_cluster, counted_twice=0.0):
    """Turn the estimates without each cluster into the jackknife's error."""
    count = len(without_cluster)
    variance = (count - 1) * np.var(without_cluster)
    freedom = min(count - 1, 2 / (2 / (count - 1) + stats.kurtosis(without_cluster) / count))
    return StandardError(np.sqrt(max(variance - counted_twice, variance / 2)), freedom)


def of_folds(result, variable, **selection):
    """Return each point's prediction by its own fold's model, in the target's units."""
    raw = result[variable].sel(selection).sum("model").values
    return np.exp(raw) if result["transform"][0] == "log" else raw


def error_of_folds(result, feature, metric, is_counted=True):
    """Return the error of the importance in one cross-validation, whose clusters are its sites."""
    draws, sites = result.sizes["draw"], result["site"].to_series()
    is_counted = np.tile(is_counted & result["observed"].notnull().values, draws)
    # All of these have an entry for each pair of a draw and a point.
    observed, weights, own_site = (
        np.tile(result[name].values, draws) for name in ("observed", "weight", "site")
    )
    donor_site = sites[result["donor"].max("model").values.ravel()].to_numpy()
    before = np.concatenate([of_folds(result, "baseline_prediction")] * draws)
    after = np.concatenate(of_folds(result, "prediction", feature=feature))

    def change_in_skill(is_deleted):
        kept = is_counted & ~is_deleted
        skill = partial(PEERS[metric], observed[kept], sample_weight=weights[kept])
        return skill(after[kept]) - skill(before[kept])

    used_sites = np.union1d(own_site[is_counted], donor_site[is_counted])
    without_site = [
        change_in_skill((own_site == site) | (donor_site == site)) for site in used_sites
    ]
    pairs = np.arange(len(observed))
    joining_pairs = pairs[is_counted & (own_site != donor_site)]
    without_pair = [change_in_skill(pairs == pair) for pair in joining_pairs]
    return standard_error(without_site, len(without_pair) * np.var(without_pair))
