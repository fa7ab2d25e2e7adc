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
    is_zero_or_one: np.ndarray  # (centre,): whether it is always 0 or 1
    can_be_all_zero: np.ndarray  # (layer,): whether all its centres are 0 in any point

    @classmethod
    def of(cls, centres: np.ndarray, in_layer: np.ndarray) -> "Ranges":
        """Find the ranges of some training points' centres: their traits at the point itself.

        ``centres`` is (row, centre). ``in_layer`` is (centre, layer), with 1 for a member.
        """
        is_known = ~np.isnan(centres)
        is_zero_or_one = (centres == 0) | (centres == 1)
        is_all_zero = ~_any_in_layer(centres != 0, in_layer)
        return cls(
            in_layer=in_layer,
            lowest=centres.min(axis=0, where=is_known, initial=np.inf),
            highest=centres.max(axis=0, where=is_known, initial=-np.inf),
            has_gap=~is_known.all(axis=0),
            is_zero_or_one=is_zero_or_one.all(axis=0, where=is_known),
            can_be_all_zero=np.count_nonzero(is_all_zero, axis=0) > 0,
        )

    @classmethod
    def joined(cls, of_batches: Sequence["Ranges"]) -> "Ranges":
        """Return the ranges of all the points of several batches.

        Each is of the centres, which are the traits at the point itself. ``in_layer`` says which
        layer each centre belongs to.
        """
        return cls(
            in_layer=of_batches[0].in_layer,
            lowest=np.min([ranges.lowest for ranges in of_batches], axis=0),
            highest=np.max([ranges.highest for ranges in of_batches], axis=0),
            has_gap=np.any([ranges.has_gap for ranges in of_batches], axis=0),
            is_zero_or_one=np.all([ranges.is_zero_or_one for ranges in of_batches], axis=0),
            can_be_all_zero=np.any([ranges.can_be_all_zero for ranges in of_batches], axis=0),
        )

    @cached_property
    def holds_classes(self) -> np.ndarray:
        """Whether each layer has only 0 and 1 at the training points, as one of classes does."""
        return ~_any_in_layer(~self.is_zero_or_one, self.in_layer)

    def novelty(self, centres: np.ndarray) -> Novelty:
        """Mark the layers in which rows go beyond the training points, in two (row, layer) masks.

        ``centres`` is (row, centre): the traits at the point itself. ``in_layer`` is (centre,
        layer), with 1 for a member. A layer is unmet if it has a class or a gap that no training
        point has.
        """
        is_beyond = (centres < self.lowest) | (centres > self.highest)
        has_new_flag = _any_in_layer(is_beyond & (centres == 1), self.in_layer)
        # A class that has no channel sets no flag. It is new unless it is a reference class.
        is_all_zero = ~_any_in_layer(centres != 0, self.in_layer)
        has_new_class = self.holds_classes & (has_new_flag | (is_all_zero & ~self.can_be_all_zero))
        has_new_gap = _any_in_layer(np.isnan(centres) & ~self.has_gap, self.in_layer)
        return Novelty(
            is_out_of_range=_any_in_layer(is_beyond, self.in_layer) | has_new_class,
            is_unmet=has_new_class | has_new_gap,
        )


def _any_in_layer(mask: np.ndarray, in_layer: np.ndarray) -> np.ndarray:
    """Tell from a (..., centre) mask whether it marks any centre of each layer, as (..., layer).

    A centre is a trait at the point itself. ``in_layer`` is (centre, layer), with 1 for a member.
    """
    is_ever_marked = mask.reshape(-1, mask.shape[-1]).any(axis=0)  # most are not, which saves time
    return mask[..., is_ever_marked] @ in_layer[is_ever_marked] > 0
