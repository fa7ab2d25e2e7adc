"""The values and classes that the training points have, and the rows that go beyond them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Novelty(NamedTuple):
    """What is new to the models in some rows. Both are (row, layer) masks."""

    is_out_of_range: np.ndarray  # it has a value beyond the training range, or an unmet class
    is_unmet: np.ndarray  # it has a class that no training point has, or a gap where none has one


@dataclass(frozen=True, eq=False)
class Ranges:
    """What the training points hold at their centres. A layer of 0 and 1 holds classes."""

    in_layer: np.ndarray  # (centre, layer): 1 where a centre is one of the layer's
    lowest: np.ndarray  # (centre,); infinite if it is never known
    highest: np.ndarray
    has_gap: np.ndarray  # (centre,): whether any point lacks it
    is_flag: np.ndarray  # (centre,): whether it is always 0 or 1
    can_be_unset: np.ndarray  # (layer,): whether all its centres are 0 in any point

    @classmethod
    def of(cls, centres: np.ndarray, in_layer: np.ndarray) -> "Ranges":
        """Find the ranges of some training points' (row, centre) traits."""
        is_known = ~np.isnan(centres)
        is_zero_or_one = (centres == 0) | (centres == 1)
        is_unset = ~_any_in_layer(centres != 0, in_layer)
        return cls(
            in_layer=in_layer,
            lowest=centres.min(axis=0, where=is_known, initial=np.inf),
            highest=centres.max(axis=0, where=is_known, initial=-np.inf),
            has_gap=~is_known.all(axis=0),
            is_flag=is_zero_or_one.all(axis=0, where=is_known),
            can_be_unset=np.count_nonzero(is_unset, axis=0) > 0,
        )

    @classmethod
    def joined(cls, of_batches: Sequence["Ranges"]) -> "Ranges":
        """Return the ranges of all the points of several batches."""
        return cls(
            in_layer=of_batches[0].in_layer,
            lowest=np.min([ranges.lowest for ranges in of_batches], axis=0),
            highest=np.max([ranges.highest for ranges in of_batches], axis=0),
            has_gap=np.any([ranges.has_gap for ranges in of_batches], axis=0),
            is_flag=np.all([ranges.is_flag for ranges in of_batches], axis=0),
            can_be_unset=np.any([ranges.can_be_unset for ranges in of_batches], axis=0),
        )

    @cached_property
    def holds_classes(self) -> np.ndarray:
        """Whether each layer is made of flags."""
        return ~_any_in_layer(~self.is_flag, self.in_layer)

    def novelty(self, centres: np.ndarray) -> Novelty:
        """Compare rows' (row, centre) traits with the training points'."""
        is_beyond = (centres < self.lowest) | (centres > self.highest)
        has_new_flag = _any_in_layer(is_beyond & (centres == 1), self.in_layer)
        # A class that has no channel sets no flag. It is new unless it is a reference class.
        is_unset = ~_any_in_layer(centres != 0, self.in_layer)
        has_new_class = self.holds_classes & (has_new_flag | (is_unset & ~self.can_be_unset))
        has_new_gap = _any_in_layer(np.isnan(centres) & ~self.has_gap, self.in_layer)
        return Novelty(
            is_out_of_range=_any_in_layer(is_beyond, self.in_layer) | has_new_class,
            is_unmet=has_new_class | has_new_gap,
        )


def _any_in_layer(mask: np.ndarray, in_layer: np.ndarray) -> np.ndarray:
    """Tell from a (..., centre) mask whether it marks any centre of each layer, as (..., layer)."""
    is_ever_marked = mask.reshape(-1, mask.shape[-1]).any(axis=0)  # most are not, which saves time
    return mask[..., is_ever_marked] @ in_layer[is_ever_marked] > 0
