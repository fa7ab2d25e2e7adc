"""Which points the models were trained on, and the folds in which those points meet new ground."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.compact_groups import compact_groups
from patchimp._core.ground import ground_xy
from patchimp._core.rows import select_rows
from patchimp._maps.applicability.distances import Fold
from patchimp._methods.study import Study
from patchimp._models.model import Model

_GROUP_COUNT = 20  # into which the training points are divided, where there are no fold models


class _Split(NamedTuple):
    """One model's division of the store, as masks over its points."""

    is_trained_on: np.ndarray
    is_held_out: np.ndarray


@dataclass(frozen=True, eq=False)
class TrainingSplits:
    """The distinct ways in which the models divide the store into training and held-out points."""

    splits: Sequence[_Split]

    @classmethod
    def of(cls, study: Study, models: Iterable[Model]) -> "TrainingSplits":
        """Read the `train` and `rows` of the models, as the user gave them."""
        has_target = ~np.isnan(study.targets.observed).all(axis=1)
        if not has_target.any():  # no target was named, so any point may have had one
            has_target[:] = True
        splits = [_split_of(study.store, model, has_target) for model in models]
        distinct = {np.packbits(split).tobytes(): split for split in splits}
        return cls(list(distinct.values()))

    @property
    def rows(self) -> np.ndarray:
        """The sorted positions in the store that any model was trained on."""
        return np.flatnonzero(np.any([split.is_trained_on for split in self.splits], axis=0))

    def folds(self, store: xr.Dataset, rows: np.ndarray) -> tuple[list[Fold], str]:
        """Divide some training rows, which are in random order, and say in words how it was done.

        The folds are the models' own if those hold out at least half of the rows. Otherwise they
        are groups of the rows, compact on the ground if the rows have locations.
        """
        folds = []
        is_ever_held_out = np.zeros(len(rows), bool)
        for split in self.splits:
            is_held_out, is_trained_on = split.is_held_out[rows], split.is_trained_on[rows]
            if is_held_out.any() and is_trained_on.any():
                folds.append(Fold(np.flatnonzero(is_held_out), np.flatnonzero(is_trained_on)))
                is_ever_held_out |= is_held_out
        if is_ever_held_out.mean() >= 0.5:
            return folds, "1 fold" if len(folds) == 1 else f"{len(folds):,} folds"

        group_of_row, kind = _groups(store, rows)
        folds = [
            Fold(np.flatnonzero(group_of_row == group), np.flatnonzero(group_of_row != group))
            for group in np.unique(group_of_row)
        ]
        return folds, f"{len(folds)} {kind} groups"


def _split_of(store: xr.Dataset, model: Model, has_target: np.ndarray) -> _Split:
    """Mark the points that a model was trained on, and those that it holds out.

    Without `train`, it is taken to have learnt from all the points with a target outside its
    `rows`.
    """
    is_in_rows = select_rows(store, model.rows)
    if model.train is not None:
        is_trained_on = select_rows(store, model.train, "train")
    elif (has_target & ~is_in_rows).any():
        is_trained_on = has_target & ~is_in_rows
    else:
        is_trained_on = has_target
    return _Split(is_trained_on, is_in_rows & ~is_trained_on)


def _groups(store: xr.Dataset, rows: np.ndarray) -> tuple[np.ndarray, str]:
    """Return a group for each of the rows, and whether the groups are "compact" or "random"."""
    group_of_row = np.arange(len(rows)) % _GROUP_COUNT
    xy = ground_xy(store)
    if xy is None:
        return group_of_row, "random"
    has_location = np.isfinite(xy[rows]).all(axis=1)
    locations, location_of_row = np.unique(xy[rows[has_location]], axis=0, return_inverse=True)
    if len(locations) < 2:
        return group_of_row, "random"
    group_of_location = compact_groups(locations, min(_GROUP_COUNT, len(locations)))
    group_of_row[has_location] = group_of_location[location_of_row.ravel()]
    return group_of_row, "compact"
