"""Classes have no residual, so they come whole from a point where the same ones were as likely."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import BATCH_BYTES, TASK_BYTES
from patchimp._inputs.parts import stored_values
from patchimp._methods.conditional.normal_scores import (
    Channel,
    Patches,
    PatchesOf,
    PoolScores,
    StoredValues,
    centre_of,
)
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.conditional.ties import Trend

_NEIGHBOURS = 3  # more would be less alike, and credit a proxy more often
_MOST_CANDIDATES = 20_000
_TIE_BREAK = 1e-4
_BYTES_FOR_A_NEIGHBOUR = 48  # its distance, position and location, and their sorted copies
_NO_DONOR = -1


@dataclass(frozen=True, eq=False)
class ClassOdds:
    """Predicts the scores of one feature's class channels from the other features."""

    class_channel_numbers: list[int]
    slopes: np.ndarray  # (level, class channel, channel), added to the trends
    trends: list[Trend | None]  # for each class channel whose odds are curved

    def trend_values(self, patches_of: PatchesOf, n_rows: int) -> np.ndarray:
        """Predict the non-linear part of each class channel's score, or 0 where it has none.

        ``patches_of`` gives any channel's scores by its number. The result is (2, class channel,
        row): the patches' means, and then their centres less those.
        """
        values = np.zeros((2, len(self.trends), n_rows))
        for position, trend in enumerate(self.trends):
            if trend is not None:
                cells = trend.predict(patches_of)  # (row, cell)
                centre = centre_of(trend.regression.patch_shape) if cells.shape[1] > 1 else 0
                mean = cells.mean(axis=1)
                values[:, position] = mean, cells[:, centre] - mean
        return values

    def expected(self, means: np.ndarray, centres: np.ndarray, trends: np.ndarray) -> np.ndarray:
        """Return the classes expected in the patch and at its centre, as a model may read either.

        ``means`` and ``centres`` are (channel, row), ``trends`` is from `trend_values`, and the
        result is (row, expectation). ``means`` are patches' mean scores, and ``centres`` their
        centre cells' deviations from those. The expectations are each class channel's score in the
        patch and then, if the centre has slopes of its own, at the centre.
        """
        mean_slopes, deviation_slopes = self.slopes
        trend_means, trend_centres = trends
        in_patch = mean_slopes @ means + trend_means  # (class channel, row)
        if not deviation_slopes.any():
            return in_patch.T
        at_centre = in_patch + deviation_slopes @ centres + trend_centres
        return np.vstack([in_patch, at_centre]).T


class Candidates:
    """The points that can give their classes, for all features at once.

    ``sample_positions`` are among the rows of the `StoreScores`. ``cells_by_array`` has their
    values of each class channel, by `_array_key`, and ``trend_values`` the trends of each feature's
    odds.
    """

    def __init__(
        self, store_scores: StoreScores, scored_rows: np.ndarray, odds: Sequence[ClassOdds]
    ) -> None:
        """Sample some points, and read their classes and the trends that predict them.

        ``scored_rows`` are rows of the store. Each of the ``odds`` predicts one feature's classes
        from other channels, and its trends are the non-linear part of that prediction. They are
        kept by odds, each as (patch mean or centre, class channel, candidate).
        """
        # The classes of a column of text are many channels, but one array.
        channel_number_by_array_key = {}
        for number, channel in enumerate(store_scores.channels):
            if channel.is_class:
                channel_number_by_array_key[_array_key(channel)] = number
        row_bytes = sum(
            4 * prod(store_scores.channels[number].patch_shape)
            for number in channel_number_by_array_key.values()
        )
        most_candidates = min(_MOST_CANDIDATES, TASK_BYTES // row_bytes)
        self.sample_positions = np.sort(_eligible(store_scores, scored_rows)[:most_candidates])
        rows = store_scores.rows[self.sample_positions]
        self.location_of_store_row = store_scores.location_of_store_row
        self.location_numbers = store_scores.location_of_store_row[rows]

        channels_in_trends: set[int] = set()
        for feature_odds in odds:
            for trend in filter(None, feature_odds.trends):
                channels_in_trends |= trend.regression.channels

        cell_pieces: dict[tuple[str, int | None], list[StoredValues]] = {
            key: [] for key in channel_number_by_array_key
        }
        trend_pieces: dict[ClassOdds, list[np.ndarray]] = {
            feature_odds: [] for feature_odds in odds
        }
        for cells_by_channel in store_scores.read_again(
            channels_in_trends.union(channel_number_by_array_key.values()), rows
        ):
            for key, number in channel_number_by_array_key.items():
                cell_pieces[key].append(cells_by_channel[number].copy())
            patches = {}
            for number in channels_in_trends:
                channel = store_scores.channels[number]
                patches[number] = Patches.of(
                    channel.patch_shape, channel.scores(cells_by_channel[number])
                )
            n_rows = len(next(iter(cells_by_channel.values())))
            for feature_odds, pieces in trend_pieces.items():
                pieces.append(feature_odds.trend_values(patches.__getitem__, n_rows))
        self.cells_by_array = {key: _joined(pieces) for key, pieces in cell_pieces.items()}
        self.trend_values = {
            feature_odds: np.dstack(pieces) for feature_odds, pieces in trend_pieces.items()
        }


def _array_key(channel: Channel) -> tuple[str, int | None]:
    """Identify a channel's cells: its array's name, and its position there or None for a column."""
    return channel.array_name, channel.position_in_array


def _eligible(store_scores: StoreScores, scored_rows: np.ndarray) -> np.ndarray:
    """Return, in random order, the sampled points whose classes occur among the ``scored_rows``.

    They are positions in ``store_scores.rows``. A model may refuse a class that it has never met.
    """
    order = np.argsort(store_scores.random_keys)
    class_columns = {
        channel.array_name
        for channel in store_scores.channels
        if channel.is_class and channel.position_in_array is None
    }
    for part in store_scores.parts:
        if not part.is_numeric and part.source in class_columns:
            classes = pd.Series(stored_values(store_scores.store, part.source))
            is_met = classes.isin(classes[scored_rows]).to_numpy()
            order = order[is_met[store_scores.rows[order]]]
    return order


def _joined(pieces: list[StoredValues]) -> StoredValues:
    """Join stretches of rows, keeping a column's own type."""
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return pd.concat([pd.Series(piece) for piece in pieces]).values


class ClassDonors:
    """Finds the candidates whose odds of one feature's classes are most like a point's."""

    def __init__(self, store_scores: StoreScores, candidates: Candidates, odds: ClassOdds) -> None:
        """Build a search tree of the candidates, by the classes that ``odds`` expects of them.

        ``expected`` is (candidate, expectation). It is searched along its principal axes.
        """
        from scipy.spatial import KDTree

        self.candidates = candidates
        self.odds = odds
        channels = [store_scores.channels[number] for number in odds.class_channel_numbers]
        self._channel_by_array = {_array_key(channel): channel for channel in channels}

        sample_positions = candidates.sample_positions
        means = np.nan_to_num(store_scores.means[:, sample_positions])
        centres = np.nan_to_num(store_scores.centres[:, sample_positions])
        expected = odds.expected(means, centres, candidates.trend_values[odds])
        # Of many classes, most directions vary only by chance, and would crowd out the real ones.
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(expected.T, bias=True)))
        self._scaled_principal_axes = directions * np.sqrt(
            variances.clip(0) / max(variances.max(), _TIE_BREAK)
        )
        self._tree = KDTree(
            self._tree_coordinates(expected, store_scores.random_keys[sample_positions])
        )

    def _tree_coordinates(self, expected: np.ndarray, random_keys: np.ndarray) -> np.ndarray:
        """Turn (row, expectation) expected classes into (row, axis) coordinates in the search tree.

        A last, tiny axis holds each row's random 64-bit key, which parts rows that expect the same.
        """
        return np.column_stack(
            [expected @ self._scaled_principal_axes, _TIE_BREAK * (random_keys / 2.0**64)]
        )

    def nearest(self, scores: PoolScores, rows: np.ndarray, random_keys: np.ndarray) -> np.ndarray:
        """Return the nearest candidates at other locations as (row, neighbour), or -1 for none.

        ``rows`` are the positions in the store of the first rows of the ``scores``. ``random_keys``
        break ties, one for each row. Candidates are near if the other features predict the same
        classes for them.
        """
        recipients = slice(len(rows))
        trends = self.odds.trend_values(
            lambda number: scores.patches(number).of_rows(recipients), len(rows)
        )
        expected = self.odds.expected(
            scores.means[:, recipients], scores.centres[:, recipients], trends
        )
        coordinates = self._tree_coordinates(expected, random_keys)
        locations = self.candidates.location_of_store_row[rows]

        # The search widens only for rows whose nearest candidates share their location.
        n_candidates = self._tree.n
        nearest = np.full((len(rows), min(_NEIGHBOURS, n_candidates)), _NO_DONOR)
        pending_rows = np.arange(len(rows))
        n_searched = 0
        while len(pending_rows) and n_searched < n_candidates:
            n_searched = min(max(4 * n_searched, _NEIGHBOURS + 1), n_candidates)
            most_rows = BATCH_BYTES // (_BYTES_FOR_A_NEIGHBOUR * n_searched)
            for stretch in even_slices(len(pending_rows), most_rows):
                batch = pending_rows[stretch]
                nearest[batch] = self._search(coordinates[batch], locations[batch], n_searched)
            pending_rows = pending_rows[nearest[pending_rows, -1] == _NO_DONOR]
        return nearest

    def _search(
        self, coordinates: np.ndarray, locations: np.ndarray, n_searched: int
    ) -> np.ndarray:
        """Return the first few of each row's nearest candidates that lie at another location.

        ``coordinates`` are (row, axis) in the search tree. The result is (row, neighbour). It holds
        candidates' numbers, or -1 where too few of the ``n_searched`` lie elsewhere.
        """
        _, neighbours = self._tree.query(coordinates, range(1, n_searched + 1))  # (row, neighbour)
        is_here = self.candidates.location_numbers[neighbours] == locations[:, None]
        first_elsewhere = np.argsort(is_here, axis=1, kind="stable")[:, :_NEIGHBOURS]
        return np.take_along_axis(np.where(is_here, _NO_DONOR, neighbours), first_elsewhere, axis=1)

    def give(self, arrays: Mapping[str, StoredValues], donors: np.ndarray) -> None:
        """Write one candidate's classes into each row of the arrays, wherever both are known.

        ``donors`` holds the number of each row's candidate, and ``arrays`` the stored values by
        name.
        """
        for key, channel in self._channel_by_array.items():
            cells = channel.cells(arrays)
            donated = self.candidates.cells_by_array[key][donors]  # shaped as the cells
            is_taken = ~(pd.isna(cells) | pd.isna(donated))
            is_taken[donors == _NO_DONOR] = False
            cells[is_taken] = donated[is_taken]
