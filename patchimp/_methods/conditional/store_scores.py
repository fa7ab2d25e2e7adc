"""Read what the regressions need of the store's points, a few rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.arrays import digest, even_slices
from patchimp._core.budgets import TASK_BYTES
from patchimp._core.strata import locations
from patchimp._inputs.parts import Part, read_parts
from patchimp._methods.conditional.normal_scores import (
    MOST_CLASSES,
    Channel,
    Patches,
    StoredValues,
    centre_of,
    channels_by_shape,
    patch_means,
)

_MOST_MEANS = 1 << 24  # points times channels
_FEWEST_FOR_A_CHANNEL = 20  # points in a sample, which then shrinks importances by 5% at most
_MOST_CELLS = 1 << 22  # for quantiles and deviations, though each point gives at least one


class _ChannelSample(NamedTuple):
    """What is kept of one channel's scores."""

    channel: Channel
    means: np.ndarray  # (row,)
    centres: np.ndarray  # (row,) less the mean
    deviations: np.ndarray  # (row, sampled cell)
    digest: str


class StoreScores:
    """The scores of all the store's points or, of very many, a sample with the scored ones first.

    ``rows`` are the points' positions in the store, and ``random_keys`` a random integer for each.
    ``means`` and ``centres`` (the point's own cell, less the mean) are (channel, row).
    ``deviations`` pairs the numbers of each shape's channels with their (channel, row, sampled
    cell) deviations from the mean. All are NaN where missing.
    """

    def __init__(self, store: xr.Dataset, parts: Sequence[Part], scored_rows: np.ndarray) -> None:
        """Read the normal scores of the parts' channels, at all points or a sample of very many.

        ``scored_rows`` enter the sample first. ``means`` are the patches' means and ``centres``
        their centre cells less those, both (channel, row). Deviations are (row, sampled cell)
        scores less the mean.
        """
        self.store = store
        self.parts = parts
        self.location_of_store_row = locations(store)

        most_channels = sum(
            len(part.channels) if part.is_numeric else MOST_CLASSES for part in parts
        )
        most_rows = max(_MOST_MEANS // most_channels, _FEWEST_FOR_A_CHANNEL * most_channels)
        # Chance is tied to the labels, so that the store's order does not matter.
        random_keys = pd.util.hash_array(store.variables["point"].values.astype(np.int64))
        is_unscored = ~np.isin(np.arange(len(random_keys)), scored_rows)
        self.rows = np.sort(np.lexsort([random_keys, is_unscored])[:most_rows])
        self.random_keys = random_keys[self.rows]
        self._most_cells_per_patch = max(_MOST_CELLS // (len(self.rows) * most_channels), 1)

        samples: list[_ChannelSample] = []
        for part in parts:
            samples += self._sample(part)
        self.channels = [sample.channel for sample in samples]
        self.means = np.stack([sample.means for sample in samples])
        self.centres = np.stack([sample.centres for sample in samples])
        self.digest = digest(sample.digest.encode() for sample in samples)
        self.deviations: list[tuple[list[int], np.ndarray]] = []
        self._deviations_by_channel: dict[int, np.ndarray] = {}
        for patch_shape, members in channels_by_shape(self.channels).items():
            if patch_shape:
                stacked = np.stack([samples[number].deviations for number in members])
                self.deviations.append((members, stacked))
                self._deviations_by_channel.update(zip(members, stacked, strict=True))

    def patches(
        self, number: int, rows: slice | np.ndarray = slice(None), most_cells: int = _MOST_CELLS
    ) -> Patches:
        """Return a channel's scores in some of the rows, with up to ``most_cells`` of each.

        Scores are kept as each patch's mean, and the deviations of its centre and other cells from
        that.
        """
        patch_shape = self.channels[number].patch_shape
        mean = self.means[number, rows, None]
        if not patch_shape:
            return Patches(patch_shape, mean, mean, mean)
        deviations = self._deviations_by_channel[number]
        n_sampled = deviations.shape[1]
        if n_sampled > most_cells:
            deviations = deviations[:, np.arange(most_cells) * n_sampled // most_cells]
        return Patches(
            patch_shape, mean + deviations[rows], mean + self.centres[number, rows, None], mean
        )

    def read_again(
        self, numbers: Iterable[int], rows: np.ndarray
    ) -> Iterator[dict[int, StoredValues]]:
        """Yield the whole cells of these channels, by number, for stretches of the store's rows."""
        channel_by_number = {number: self.channels[number] for number in numbers}
        wanted = {(channel.array_name, channel.name) for channel in channel_by_number.values()}
        parts = []
        for part in self.parts:
            is_wanted = np.array([(part.source, name) in wanted for name in part.channels])
            if is_wanted.any():
                parts.append(part.only(is_wanted))
        part_of_array = {part.source: part for part in parts}

        for stretch in _stretches(len(rows), parts):
            arrays = dict(
                zip(part_of_array, read_parts(self.store, parts, rows[stretch]), strict=True)
            )
            cells_by_channel = {}
            for number, channel in channel_by_number.items():
                part, array = part_of_array[channel.array_name], arrays[channel.array_name]
                if part.is_column:
                    cells_by_channel[number] = array
                else:
                    cells_by_channel[number] = array[:, part.channels.index(channel.name)]
            yield cells_by_channel

    def _sample(self, part: Part) -> Iterator[_ChannelSample]:
        """Yield each of a part's channels, with its patch means and deviations from those."""
        channels, sampled_cells = self._fit_channels(part)
        keeps_every_cell = prod(part.shape) <= self._most_cells_per_patch
        from_whole_patches = None if keeps_every_cell else self._means_and_centres(part, channels)
        for position, (channel, cells) in enumerate(zip(channels, sampled_cells, strict=True)):
            scores = channel.scores(cells)
            means, centres = (
                _mean_and_centre(part, scores)
                if from_whole_patches is None
                else from_whole_patches[position]
            )
            hashed = str(digest([channel.knots, scores.astype(np.float16)]))
            yield _ChannelSample(channel, means, centres - means, scores - means[:, None], hashed)

    def _fit_channels(self, part: Part) -> tuple[list[Channel], list[StoredValues]]:
        """Return a part's channels, and the sample of cells that each one learned from.

        The samples are a list, with a (row,) column or (row, sampled cell) values for each channel.
        """
        if part.is_column:
            (column,) = read_parts(self.store, [part], self.rows)
            channels = Channel.of_column(part, column)
            return channels, [column] * len(channels)
        sample = np.concatenate([self._thinned(rows, cells) for rows, cells in self._read(part)])
        cells_by_channel = list(sample.swapaxes(0, 1))
        if part.holds_codes:
            channels = Channel.of_column(part, cells_by_channel[0])
            return channels, cells_by_channel * len(channels)
        return [
            Channel(part, index, cells) for index, cells in enumerate(cells_by_channel)
        ], cells_by_channel

    def _means_and_centres(self, part: Part, channels: Sequence[Channel]) -> np.ndarray:
        """Read whole patches, and return their mean and centre scores as (channel, 2, row)."""
        summaries = np.empty((len(channels), 2, len(self.rows)))
        for rows, cells in self._read(part):
            for position, channel in enumerate(channels):
                scores = channel.scores(cells[:, channel.position_in_array])
                summaries[position, :, rows] = _mean_and_centre(part, scores)
        return summaries

    def _read(self, part: Part) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the sampled rows, each with the part's (row, channel, cell) values."""
        for rows in _stretches(len(self.rows), [part]):
            (cells,) = read_parts(self.store, [part], self.rows[rows])
            yield rows, cells.reshape(*cells.shape[:2], -1)

    def _thinned(self, rows: slice, cells: np.ndarray) -> np.ndarray:
        """Keep some of (row, channel, cell) values, spread over each patch from a random start."""
        n_cells, n_kept = cells.shape[2], self._most_cells_per_patch
        if n_cells <= n_kept:
            return cells
        starts = (self.random_keys[rows] % np.uint64(n_cells)).astype(np.intp)
        kept = (starts[:, None] + np.arange(n_kept) * n_cells // n_kept) % n_cells
        return np.take_along_axis(cells, kept[:, None], axis=2)


def _mean_and_centre(part: Part, scores: np.ndarray) -> np.ndarray:
    """Return the mean and the centre of whole (row, cell) patches, as (2, row)."""
    return np.stack([patch_means(scores), scores[:, centre_of(part.shape)]])


def _stretches(n_rows: int, parts: Sequence[Part]) -> list[slice]:
    """Cut rows into stretches that can be read at once, at four bytes to a cell."""
    row_bytes = sum(4 * len(part.channels) * prod(part.shape) for part in parts)
    return even_slices(n_rows, TASK_BYTES // row_bytes)
