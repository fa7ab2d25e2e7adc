"""Split rows into parts that are independent of each other, as far as the data can tell."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from patchimp._core.columns import coordinates
from patchimp._core.compact_groups import compact_groups
from patchimp._core.ground import ground_xy
from patchimp._core.strata import locations
from patchimp._methods.study import Study

_MOST_GROUPS = 20
_MOST_INNER_FOLDS = 5
_FEWEST_FOLDS_TO_RESAMPLE = 3


class Splits:
    """The folds of one family of models, and the places of their rows."""

    def __init__(self, study: Study, models: Sequence[int]) -> None:
        """Note each row's location and ground coordinates, and which of these models scores it."""
        self._targets = study.targets
        self._location_of_row = locations(study.store)
        self._xy = None if coordinates(study.store) is None else ground_xy(study.store)
        self._fold_of_row = np.full(len(study.labels), -1)  # the first model that scores each row
        for model in reversed(models):
            self._fold_of_row[study.models[model].rows] = model

    def inner_folds(self, training_rows: np.ndarray) -> list[np.ndarray]:
        """Return sets of training rows on which a fit to the other training rows can be scored.

        They are the user's own folds, which may keep apart what no coordinate shows, if those
        divide most of the rows. Otherwise each is some groups on the ground. Each set holds
        positions in the store.
        """
        rows = np.unique(training_rows)
        group_of_row = self._fold_of_row[rows]
        is_in_a_fold = group_of_row >= 0
        if is_in_a_fold.mean() >= 0.5 and np.ptp(group_of_row[is_in_a_fold]) > 0:
            scorable_rows, group_of_row = rows[is_in_a_fold], group_of_row[is_in_a_fold]
        else:
            scorable_rows, group_of_row = rows, self._groups_on_the_ground(rows)

        fold_numbers = _renumbered(group_of_row) % _MOST_INNER_FOLDS
        folds = []
        for number in np.unique(fold_numbers):
            fold = self._sparing_rare_classes(scorable_rows[fold_numbers == number], rows)
            rest = np.setdiff1d(rows, fold)
            if (self._targets.varies(fold) & self._targets.varies(rest)).any():
                folds.append(fold)
        return folds

    def _sparing_rare_classes(self, fold: np.ndarray, training_rows: np.ndarray) -> np.ndarray:
        """Take from a fold any class that only it holds, as some models must be fitted on all.

        ``fold``, ``training_rows`` and the result are positions in the store.
        """
        if self._targets.kind != "multiclass":
            return fold
        class_of_row = self._targets.observed[:, 0]
        classes_elsewhere = class_of_row[np.setdiff1d(training_rows, fold)]
        return fold[np.isin(class_of_row[fold], classes_elsewhere)]

    def groups_to_resample(self, scored_rows: np.ndarray) -> np.ndarray:
        """Number the group of each scored row, from 0. Rows with no place go by their folds."""
        fold_of_row = _renumbered(self._fold_of_row[scored_rows])
        if self._xy is None and fold_of_row.max() + 1 >= _FEWEST_FOLDS_TO_RESAMPLE:
            return fold_of_row % _MOST_GROUPS
        return self._groups_on_the_ground(scored_rows)

    def _groups_on_the_ground(self, rows: np.ndarray) -> np.ndarray:
        """Number each row's compact group, from 0. Rows at one location always share theirs."""
        location = pd.factorize(self._location_of_row[rows])[0]
        if location.max() == 0:  # as for one site that was sampled at many times
            location = pd.factorize(rows)[0]
        group_of_row = location % _MOST_GROUPS  # which stands for any row that has no place
        if self._xy is not None:
            has_coordinates = np.isfinite(self._xy[rows]).all(axis=1)
            places, place_of_row = np.unique(
                self._xy[rows[has_coordinates]], axis=0, return_inverse=True
            )
            if len(places) > _MOST_GROUPS:
                group_of_row[has_coordinates] = compact_groups(places, _MOST_GROUPS)[place_of_row]
        return _renumbered(group_of_row)


def _renumbered(numbers: np.ndarray) -> np.ndarray:
    """Number the distinct values from 0, in their order."""
    return np.unique(numbers, return_inverse=True)[1]
