"""At points, sums of trees get their values from tables, and sample only what is cut off."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import TASK_BYTES
from patchimp._core.lazy import read_here
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._methods.study import Study
from patchimp._routes.exact_trees import BackgroundEffects, ExactTrees, exact_trees
from patchimp._routes.runner import Runner

_MOST_PROBES = 256


class TreesAtPoints(NamedTuple):
    """One model's exact values, and what its intervals need in place of the draws."""

    exact: ExactTrees
    background_effects: BackgroundEffects

    def cases(self, pool: Pool) -> np.ndarray:
        """Return each unit's Shapley values, then its background effects, as (case, row, output).

        A background effect is what the row does, as part of the background, to other rows' values.
        """
        pool.count_predictions(asked=pool.donors.size, by_shortcut=pool.donors.size)
        return np.concatenate([self.exact.values(pool), self.background_effects(pool)])


def trees_at_points(
    study: Study, runners: Sequence[Runner], family_rows: Sequence[np.ndarray]
) -> list[TreesAtPoints | None]:
    """Prepare each model that is a sum of trees, by reading its family's rows of the store.

    Any other model gets None. The probes are a few rows on which to measure what each point of the
    background does to the values. ``runners`` and ``family_rows`` have an entry for each model.
    """
    by_model: list[TreesAtPoints | None] = []
    all_trees = exact_trees(runners, lambda model: _in_pools(study, family_rows[model]))
    for exact, rows in zip(all_trees, family_rows, strict=True):
        if exact is None:
            by_model.append(None)
            continue
        by_label = rows[np.argsort(study.labels[rows])]  # so the store's order does not matter
        evenly_spaced = (
            np.linspace(0, len(rows) - 1, min(len(rows), _MOST_PROBES)).round().astype(int)
        )
        probes = _read(study, np.sort(by_label[evenly_spaced]))
        by_model.append(TreesAtPoints(exact, exact.background_effects(probes)))
    return by_model


def _in_pools(study: Study, rows: np.ndarray) -> Iterator[Pool]:
    """Read some sorted rows of the store, a task's worth at a time."""
    for part in even_slices(len(rows), TASK_BYTES // row_bytes(study.arrays)):
        yield _read(study, rows[part])


def _read(study: Study, rows: np.ndarray) -> Pool:
    """Read what the models take for some sorted rows of the store."""
    loaded = read_here(*(array[rows] for array in study.arrays.values()))
    return Pool.alone(dict(zip(study.arrays, loaded, strict=True)), rows, study.labels[rows])
