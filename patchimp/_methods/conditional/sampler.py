"""Make each point's new patches: what the other features say of it, plus its donor's residual."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Unit
from patchimp._methods.conditional import cautions
from patchimp._methods.conditional.class_donors import Candidates, ClassDonors
from patchimp._methods.conditional.features import FeatureFit, fit_features
from patchimp._methods.conditional.normal_scores import Channel, Patches, PoolScores, StoredValues
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.conditional.ties import Tie


class Sampler:
    """Draws features anew, for the models that read the same cells of a store.

    ``explained`` is each unit's R² on the others. Each list in ``disjoint_units`` holds units that
    one call of `new_rows` can draw together.
    """

    def __init__(
        self, stored: StoreScores, units: Sequence[Unit], scored: np.ndarray, seed: int
    ) -> None:
        self.channels = stored.channels
        self.digest = stored.digest
        self.seed = seed

        features = [_channel_numbers(self.channels, unit) for unit in units]
        cautions.check_enough_points(stored, features)
        self.fits, covariance = fit_features(stored, features)
        cautions.name_near_copies(stored, covariance, features, self.fits)
        self.explained = np.array([fit.explained for fit in self.fits])
        self.disjoint_units = _disjoint_units(features)

        odds_of = {unit: fit.odds for unit, fit in enumerate(self.fits) if fit.odds is not None}
        self.class_donors: dict[int, ClassDonors] = {}
        if odds_of:
            candidates = Candidates(stored, scored, list(odds_of.values()))
            for unit, odds in odds_of.items():
                self.class_donors[unit] = ClassDonors(stored, candidates, odds)

    def new_rows(
        self, pool: Pool, scores: PoolScores, units: list[int], draws: slice
    ) -> dict[str, StoredValues]:
        """Return a row for each draw and point, in which each of these units is drawn anew."""
        donors = pool.donors[draws]
        recipients = np.tile(np.arange(len(pool.rows)), len(donors))
        arrays = {name: array[recipients] for name, array in pool.values.items()}

        # One matrix product gives the linear part of every quantity's residual.
        weights = np.concatenate([self.fits[unit].weights for unit in units], axis=1)
        linear_parts = iter(scores.weighted_sums(weights))
        for unit in units:
            fit = self.fits[unit]
            drawing = _Drawing(fit, scores, donors, arrays)
            if unit in self.class_donors:
                class_donors = self.class_donors[unit]
                chosen = self._choose_class_donors(class_donors, pool, scores, draws)
                drawing.draw_classes(class_donors, chosen)
            for position in range(len(fit.quantities)):
                drawing.draw_quantity(position, next(linear_parts))
        return arrays

    def _choose_class_donors(
        self, class_donors: ClassDonors, pool: Pool, scores: PoolScores, draws: slice
    ) -> np.ndarray:
        """Return a candidate for each (draw, row). A row takes its nearest ones in turn."""
        salt = np.random.default_rng(self.seed).integers(2**63)
        lots = pd.util.hash_array(pool.labels.astype(np.int64) ^ salt)
        nearest = class_donors.nearest(scores, pool.rows, lots)
        n_rows, n_neighbours = nearest.shape
        first_turns = (lots % np.uint64(2**31)).astype(int)
        turns = np.arange(len(pool.donors))[draws, None] + first_turns
        return nearest[np.arange(n_rows), turns % n_neighbours]


class _Drawing:
    """One feature being drawn anew, channel by channel, into the ``arrays`` of made-up rows.

    ``donors`` are (draw, row) positions in the pool that the ``scores`` describe.
    """

    def __init__(
        self,
        fit: FeatureFit,
        scores: PoolScores,
        donors: np.ndarray,
        arrays: Mapping[str, StoredValues],
    ) -> None:
        self.fit = fit
        self.scores = scores
        self.donors = donors
        self.arrays = arrays
        self.n_rows = donors.shape[1]
        self._read_by_ties = set().union(*(tie.channels for tie in fit.ties if tie is not None))
        self._drawn: dict[int, Patches] = {}  # the new scores of those channels, once they have any
        self._class_effects: list[np.ndarray] = []  # of the new classes, on each residual

    def draw_classes(self, class_donors: ClassDonors, chosen: np.ndarray) -> None:
        """Write the classes of the (draw, row) candidates, and note how quantities must follow."""
        if not self.fit.quantities:
            class_donors.give(self.arrays, chosen.ravel())
            return
        numbers = class_donors.odds.numbers
        channels = [self.scores.channels[number] for number in numbers]
        weights = self.fit.weights[:, :, numbers]
        sums_before = PoolScores(channels, self.arrays).weighted_sums(weights)
        class_donors.give(self.arrays, chosen.ravel())
        new_scores = PoolScores(channels, self.arrays)
        for before, after in zip(sums_before, new_scores.weighted_sums(weights), strict=True):
            self._class_effects.append((after - before).reshape(*chosen.shape, -1))
        for number, cells in zip(numbers, new_scores.cells, strict=True):
            self._remember(number, cells.reshape(*chosen.shape, -1))

    def draw_quantity(self, position: int, linear_part: np.ndarray) -> None:
        """Write new values of one quantity, given the weighted sum in its (row, cell) residuals."""
        number, tie = self.fit.quantities[position], self.fit.ties[position]
        own_scores = self.scores.cells[number]
        if tie is None:
            residuals = linear_part + 0 * own_scores  # so that they are missing where the cell is
            new_scores = self._exchanged(position, own_scores, residuals)
        else:
            new_scores = self._exchanged_given(tie, position, own_scores, linear_part)
        self._remember(number, new_scores)
        _write(self.scores.channels[number], self.arrays, new_scores)

    def _exchanged(self, position: int, scores: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return (draw, row, cell) scores in which each row has its donor's residual."""
        exchanged = residuals[self.donors]
        exchanged += scores[: self.n_rows] - residuals[: self.n_rows]
        if self._class_effects:
            exchanged -= self._class_effects[position]
        return exchanged

    def _exchanged_given(
        self, tie: Tie, position: int, scores: np.ndarray, linear_part: np.ndarray
    ) -> np.ndarray:
        """Exchange residuals of the scores given a tie, and return plain normal scores."""
        forecast = tie.forecast(self.scores.patches)
        untied = tie.untied(scores, forecast)
        exchanged = self._exchanged(position, untied, untied + linear_part)
        if tie.channels.isdisjoint(self._drawn):
            return tie.tied(exchanged, forecast.of_first(self.n_rows))
        return tie.tied(exchanged, tie.forecast(self._current_patches))

    def _current_patches(self, number: int) -> Patches:
        """Return a channel's scores in the made-up rows, as those stand."""
        if number in self._drawn:
            return self._drawn[number]
        return self.scores.patches(number).of_rows(slice(self.n_rows))

    def _remember(self, number: int, new_scores: np.ndarray) -> None:
        """Keep a channel's new (draw, row, cell) scores, if a later channel is tied to it."""
        if number in self._read_by_ties:
            own_scores = self.scores.cells[number][: self.n_rows]
            cells = np.where(np.isnan(new_scores), own_scores, new_scores)
            self._drawn[number] = Patches.of(self.scores.channels[number].grid, cells)


def _write(channel: Channel, arrays: Mapping[str, StoredValues], scores: np.ndarray) -> None:
    """Write a channel's values at these scores. Where a score is NaN, the cell stays as it is."""
    cells = channel.cells(arrays)
    scores = scores.reshape(cells.shape)
    is_known = ~np.isnan(scores)
    if is_known.all():
        cells[:] = channel.values_at(scores)
    else:
        cells[is_known] = channel.values_at(scores[is_known])


def _channel_numbers(channels: Sequence[Channel], unit: Unit) -> list[int]:
    return [number for number, channel in enumerate(channels) if channel.name in unit.channels]


def _disjoint_units(channels_of_units: Sequence[list[int]]) -> list[list[int]]:
    """Sort the units into lists that share no channel, as a made-up row holds one value of each."""
    unit_lists: list[list[int]] = []
    channels_of_lists: list[set[int]] = []
    for unit, unit_channels in enumerate(channels_of_units):
        for units, taken_channels in zip(unit_lists, channels_of_lists, strict=True):
            if taken_channels.isdisjoint(unit_channels):
                units.append(unit)
                taken_channels.update(unit_channels)
                break
        else:
            unit_lists.append([unit])
            channels_of_lists.append(set(unit_channels))
    return unit_lists
