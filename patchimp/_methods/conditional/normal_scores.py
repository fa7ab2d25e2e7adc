"""Turn a channel's cells into normal scores, and scores back into values that it holds."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from patchimp._inputs.parts import Part, StoredValues

PatchShape: TypeAlias = tuple[
    int, ...
]  # the shape of a channel's patch; empty if it is a single cell

MOST_CLASSES = 50
_LARGEST_SCORE = 5.5  # that of the largest of 26 million cells
_QUANTILES_ON_A_SIDE = 2048  # of the table of quantiles, on each side of the median


class Channel:
    """One variable of the regressions: a channel, a column, or one class of a column of text.

    It is channel ``index`` of the ``part``, and learns its distribution from a ``sample`` of its
    cells. With a ``class_value``, it is 1 where a cell holds that class, and 0 elsewhere.
    """

    def __init__(
        self, part: Part, index: int, sample: StoredValues, class_value: object = None
    ) -> None:
        """Learn how channel ``index`` of a part maps to normal scores, from a sample of its cells.

        With a ``class_value``, the channel is 1 where a cell holds that class and 0 elsewhere. The
        knots are the distinct quantiles, between whose scores any value's score is interpolated.
        """
        from scipy.special import ndtri

        self.name = part.channels[index]
        self.array_name = part.source
        self.position_in_array = None if part.is_column else index
        self.class_value = class_value
        self.patch_shape: PatchShape = part.shape if prod(part.shape) > 1 else ()

        sample_values = self._as_numbers(sample).ravel()
        n_known = max(int(np.count_nonzero(~np.isnan(sample_values))), 1)
        order = sample_values.argsort()[:n_known]
        ordered = sample_values[order]
        ranks = (_quantile_probabilities() * n_known).astype(int)
        self.quantiles = sample.ravel()[order[ranks]]  # in the channel's own dtype

        # Equal values share the score of their middle rank.
        self.knots = np.unique(ordered[ranks])
        n_below = np.searchsorted(ordered, self.knots, "left")
        n_up_to = np.searchsorted(ordered, self.knots, "right")
        self.knot_scores = ndtri((n_below + n_up_to) / (2 * n_known))

    @classmethod
    def of_column(cls, part: Part, values: StoredValues) -> list["Channel"]:
        """Return one channel for numbers, and one for each commoner class of text or codes.

        The part is a column, or a raster of class codes, and ``values`` is a sample of it.
        """
        holds_numbers = part.is_column and values.dtype.kind in "biufmM"
        if holds_numbers or pd.isna(values).all():
            return [cls(part, 0, values)]
        codes, classes = pd.factorize(np.asarray(values.ravel(), object))
        counts = np.bincount(codes[codes >= 0])
        classes_as_text = np.array([str(label) for label in classes])
        commonest = np.lexsort((classes_as_text, -counts))[:MOST_CLASSES]
        return [cls(part, 0, values, label) for label in classes[commonest]]

    @property
    def varies(self) -> bool:
        """Whether the channel takes more than one value. Its knots are its distinct quantiles."""
        return len(self.knots) > 1

    @property
    def is_class(self) -> bool:
        """Whether it has at most two distinct values (its knots), and so has no residual."""
        return len(self.knots) <= 2

    def cells(self, arrays: Mapping[str, StoredValues]) -> StoredValues:
        """Return a view of this channel: a (row,) column, or (row, ...) patches.

        ``arrays`` holds some rows of a model's arrays and columns, by name.
        """
        array = arrays[self.array_name]
        return array if self.position_in_array is None else array[:, self.position_in_array]

    def scores(self, cells: StoredValues) -> np.ndarray:
        """Return the normal scores of some cells as (row, cell), with NaN where one is missing.

        They are interpolated between the knots, which are the channel's distinct quantiles.
        """
        cell_values = self._as_numbers(cells)
        if not self.varies:
            return cell_values * 0
        flat = cell_values.ravel()
        order = flat.argsort()  # a sort costs a third of a search for each cell
        flat[order] = np.interp(flat[order], self.knots, self.knot_scores)
        return flat.reshape(cell_values.shape)

    def values_at(self, scores: np.ndarray) -> StoredValues:
        """Look up the channel's values at these normal scores, which are overwritten.

        The values are quantiles in the channel's own dtype, shaped as the scores.
        """
        scores *= _QUANTILES_ON_A_SIDE / _LARGEST_SCORE
        scores += _QUANTILES_ON_A_SIDE + 0.5
        table_positions = scores.clip(0, 2 * _QUANTILES_ON_A_SIDE, out=scores).astype(np.intp)
        return self.quantiles.take(table_positions)

    def _as_numbers(self, cells: StoredValues) -> np.ndarray:
        """Return a copy of some cells as (row, cell) floats, with NaN for what is not finite.

        If the channel stands for one class, its ``class_value``, they are 1 in that class and 0
        elsewhere.
        """
        is_numpy = isinstance(cells, np.ndarray)
        if self.class_value is not None:
            is_in_class = pd.Series(cells.ravel()) == self.class_value
            numbers = is_in_class.to_numpy(float, na_value=0).reshape(cells.shape)
        elif is_numpy and cells.dtype.kind in "biuf":
            numbers = cells.astype(float)
        else:
            numbers = pd.to_numeric(pd.Series(cells)).to_numpy(float, na_value=0)
        if not is_numpy or cells.dtype.kind != "f":
            numbers = np.where(pd.isna(cells), np.nan, numbers)  # a copy, as Arrow's are read-only
        numbers[np.isinf(numbers)] = np.nan
        return numbers.reshape(len(cells), -1)


@cache
def _quantile_probabilities() -> np.ndarray:
    """Return probabilities evenly spaced in score, so that the tails keep their detail."""
    from scipy.special import ndtr

    return ndtr(np.linspace(-_LARGEST_SCORE, _LARGEST_SCORE, 2 * _QUANTILES_ON_A_SIDE + 1))


def patch_means(cell_values: np.ndarray) -> np.ndarray:
    """Return the mean of the known cells along the last axis, or NaN where there are none."""
    means = cell_values.mean(axis=-1)
    has_gaps = np.isnan(means)
    if has_gaps.any():
        patches_with_gaps = cell_values[has_gaps]
        with np.errstate(invalid="ignore"):
            known_counts = np.isfinite(patches_with_gaps).sum(axis=-1)
            means[has_gaps] = np.nansum(patches_with_gaps, axis=-1) / known_counts
    return means


def zero_filled(scores: np.ndarray) -> np.ndarray:
    """Return scores with 0, the median, where they are missing. With no gap, there is no copy."""
    is_missing = np.isnan(scores)
    return np.where(is_missing, 0, scores) if is_missing.any() else scores


def centre_of(patch_shape: PatchShape) -> int:
    """Return the position of the point's own cell in a flattened patch."""
    if not patch_shape:
        return 0
    return int(np.ravel_multi_index([size // 2 for size in patch_shape], patch_shape))


def channels_by_shape(channels: Sequence[Channel]) -> dict[PatchShape, list[int]]:
    """Return the numbers of the channels whose patches have each shape."""
    numbers_by_shape: dict[PatchShape, list[int]] = {}
    for number, channel in enumerate(channels):
        numbers_by_shape.setdefault(channel.patch_shape, []).append(number)
    return numbers_by_shape


class Patches(NamedTuple):
    """One channel's scores in some rows, with NaN where they are missing."""

    patch_shape: PatchShape
    cells: np.ndarray  # (..., row, cell): all the cells of each patch, or a sample of them
    centre: np.ndarray  # (..., row, 1)
    mean: np.ndarray  # (..., row, 1)

    @classmethod
    def of(cls, patch_shape: PatchShape, cells: np.ndarray) -> "Patches":
        """Describe whole patches, given as (..., row, cell) scores."""
        centre = cells[..., centre_of(patch_shape), None]
        return cls(patch_shape, cells, centre, patch_means(cells)[..., None])

    def of_rows(self, rows: slice | np.ndarray) -> "Patches":
        """Return these patches' scores in just some rows."""
        return Patches(self.patch_shape, self.cells[rows], self.centre[rows], self.mean[rows])


PatchesOf: TypeAlias = Callable[[int], Patches]  # gives the patches of a channel, by its number


class PoolScores:
    """The scores of some rows in some channels, split into patch means and deviations from those.

    ``cells`` holds each channel's (row, cell) scores, with NaN where they are missing. ``means``
    and ``centres`` (the point's own cell, less the mean) are (channel, row), with 0 for missing.
    """

    def __init__(self, channels: Sequence[Channel], arrays: Mapping[str, StoredValues]) -> None:
        """Turn the channels' stored values into normal scores, and split those within each patch.

        ``means`` are the patches' means and ``centres`` their centre cells less those, both
        (channel, row). ``_deviations`` pairs the numbers of the channels of each patch shape with
        their (channel, row, cell) scores less the means.
        """
        self.channels = channels
        self.cells = [channel.scores(channel.cells(arrays)) for channel in channels]
        shape = len(channels), len(self.cells[0])
        self.means = np.zeros(shape)
        self.centres = np.zeros(shape)
        self._deviations = []
        self._patches: dict[int, Patches] = {}  # by channel, made when first asked for
        for patch_shape, members in channels_by_shape(channels).items():
            cells = np.stack([self.cells[number] for number in members])
            means = np.nan_to_num(patch_means(cells))
            self.means[members] = means
            if patch_shape:
                cells -= means[..., None]
                cells[np.isnan(cells)] = 0
                self.centres[members] = cells[..., centre_of(patch_shape)]
                self._deviations.append((members, cells))

    def patches(self, number: int) -> Patches:
        """Return the patches of the channel with this number."""
        if number not in self._patches:
            self._patches[number] = Patches.of(
                self.channels[number].patch_shape, self.cells[number]
            )
        return self._patches[number]

    def weighted_sums(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return sums over the channels, each as (row, cell), or (row, 1) if it has no deviations.

        The ``weights`` are (2, sum, channel): those of the means, and then of the deviations. A
        deviation is a cell's score less its patch's mean. ``members`` are the channels of one
        shape.
        """
        mean_weights, deviation_weights = weights
        sums = list((mean_weights @ self.means)[..., None])
        for members, deviations in self._deviations:
            sums_with_deviations = np.flatnonzero(deviation_weights[:, members].any(axis=1))
            within_patches = np.tensordot(
                deviation_weights[sums_with_deviations][:, members], deviations, 1
            )
            for position, within_patch in zip(sums_with_deviations, within_patches, strict=True):
                sums[position] = np.add(within_patch, sums[position], out=within_patch)
        return sums
