"""Backward elimination: drop the weakest features, fit again, and so on until one is left.

A *path* is one such run, on one set of training rows. A *round* takes it from one *size*, which is
a number of kept features, to the next.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import floor

import numpy as np

from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool, pool_of
from patchimp._inputs.units import Unit
from patchimp._methods.refit.refitter import NewFit, Refitter
from patchimp._methods.refit.training import Training
from patchimp._metrics.metric import Metric
from patchimp._metrics.scorer import Scorer
from patchimp._models.observed import Targets

_DONORS_IN_A_ROUND = 3  # for each row; the rounds add up, so more would gain little


def path_sizes(feature_count: int, drop: float) -> list[int]:
    """Return the sizes on a path, if each round drops this share of the features, or at least one.

    >>> path_sizes(10, 0.3)
    [10, 7, 5, 4, 3, 2, 1]
    """
    sizes = [feature_count]
    while sizes[-1] > 1:
        dropped = floor(drop * sizes[-1] + 1e-9)  # as 0.29 * 100 is just under 29
        sizes.append(max(sizes[-1] - max(dropped, 1), 1))
    return sizes


def merit(skill: np.ndarray, metric: Metric) -> np.ndarray:
    """Turn (case, target) skill into one number for each case, of which more is better.

    The errors of several targets are in different units, so each is taken relative to case 0.
    """
    if metric.greater_is_better:
        by_target = skill
    elif skill.shape[1] == 1:
        by_target = -skill
    else:
        by_target = -skill / np.where(skill[0] == 0, 1, np.abs(skill[0]))
    return np.ma.masked_array(by_target, np.isnan(by_target)).mean(axis=1).filled(np.nan)


@dataclass(frozen=True)
class Elimination:
    """One path. It sees no row but those of its training set."""

    refitter: Refitter
    training: Training
    inner_folds: Sequence[np.ndarray]  # rows of the store, all of which are training rows
    units: Sequence[Unit]  # one for each feature
    kept_counts: Sequence[int]
    targets: Targets
    metric: Metric
    labels: np.ndarray  # the `point` label of every row of the store
    seed: int

    def kept_features(self, pool: Pool) -> Iterator[np.ndarray]:
        """Drop the weakest features round by round, and yield the sorted numbers of those kept.

        ``self.kept_counts`` says how many are kept after each round, starting with all of them.
        """
        kept = np.arange(len(self.units))
        # A feature that the model does not receive must go before one that merely does harm.
        is_received = [bool(self.refitter.bound.inputs.cells(unit)) for unit in self.units]
        total_importance = np.where(is_received, 0.0, -np.inf)  # (feature,)
        yield kept
        for round_number, size in enumerate(self.kept_counts[1:]):
            total_importance[kept] += self.importances(pool, kept, round_number)
            strongest_first = kept[np.argsort(-total_importance[kept], kind="stable")]
            kept = np.sort(strongest_first[:size])
            yield kept

    def predict(self, pool: Pool, kept: np.ndarray) -> np.ndarray:
        """Fit the ``kept`` features on all training rows, and predict the pool as (row, output)."""
        with self._fitted(pool, self.training, kept) as fit:
            return fit.predict_scored_rows()

    def importances(self, pool: Pool, kept: np.ndarray, round_number: int) -> np.ndarray:
        """Return each kept feature's permutation importance, in one round of the elimination.

        The model is fitted without that round's fold of the training rows, and scored on it.
        ``kept`` holds the features' numbers.
        """
        fold = self.inner_folds[round_number % len(self.inner_folds)]  # rows of the store
        # Donors from the fold alone would hide a layer that varies only between the folds.
        random = generator(self.seed, Stream.SELECTION_DONORS, round_number)
        donor_rows = random.choice(self.training.rows, (_DONORS_IN_A_ROUND, len(fold)))
        rows_to_read, donors = pool_of(fold, donor_rows)
        positions_in_pool = self.refitter.positions_in_pool(rows_to_read)

        with self._fitted(pool, self.training.without(fold), kept) as fit:
            values = {name: array[positions_in_pool] for name, array in fit.values.items()}
            fold_pool = Pool(values, donors, fold, self.labels[fold])
            cases = fit.predict_swaps(fold_pool, [self.units[feature] for feature in kept])

        [skill] = self._scorer(fold)(cases)  # (case, target)
        baseline_merit, *swapped_merits = merit(skill, self.metric)
        merit_lost = baseline_merit - np.reshape(
            swapped_merits, (len(kept), _DONORS_IN_A_ROUND)
        ).mean(axis=1)
        return np.nan_to_num(merit_lost)

    def _fitted(
        self, pool: Pool, training: Training, kept: np.ndarray
    ) -> AbstractContextManager[NewFit]:
        """Fit with every channel held that belongs to no kept feature, as groups may overlap."""
        measured_channels = frozenset().union(*(unit.channels for unit in self.units))
        held = measured_channels.difference(*(self.units[feature].channels for feature in kept))
        name = f"{self.refitter.bound.name} with {len(kept)} feature(s)"
        return self.refitter.fitted(pool, training, held, self.seed, name)

    def _scorer(self, rows: np.ndarray) -> Scorer:
        """Return the scorer of these rows of the store, without targets that are constant there."""
        targets, scale = self.targets, self.refitter.bound.scale
        observed = np.where(targets.varies(rows), targets.observed[rows], np.nan)
        return Scorer(targets.kind, [self.metric], observed, targets.weights[rows], scale)
