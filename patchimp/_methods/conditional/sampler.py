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

    ``r_squared`` is each unit's R² on the others. Each list in ``disjoint_units`` holds units that
    one call of `new_rows` can draw together.
    """

    def __init__(
        self, store_scores: StoreScores, units: Sequence[Unit], scored_rows: np.ndarray, seed: int
    ) -> None:
        """Learn from the store how each unit follows the other channels.

        ``scored_rows`` are rows of the store. A unit that has classes gets odds, which predict
        them, and by which its class donors are found. ``digest`` is a hash of the values that were
        learnt from.
        """
        self.channels = store_scores.channels
        self.digest = store_scores.digest
        self.seed = seed

        channels_of_units = [_channel_numbers(self.channels, unit) for unit in units]
        cautions.check_enough_points(store_scores, channels_of_units)
        self.fits, covariance = fit_features(store_scores, channels_of_units)
        cautions.name_near_copies(store_scores, covariance, channels_of_units, self.fits)
        self.r_squared = np.array([fit.r_squared for fit in self.fits])
        self.disjoint_units = _disjoint_units(channels_of_units)

        odds_by_unit = {
            unit: fit.odds for unit, fit in enumerate(self.fits) if fit.odds is not None
        }
        self.class_donors: dict[int, ClassDonors] = {}
        if odds_by_unit:
            candidates = Candidates(store_scores, scored_rows, list(odds_by_unit.values()))
            for unit, odds in odds_by_unit.items():
                self.class_donors[unit] = ClassDonors(store_scores, candidates, odds)

    def new_rows(
        self, pool: Pool, scores: PoolScores, units: list[int], draws: slice
    ) -> dict[str, StoredValues]:
        """Return a row for each draw and point, in which each of these units is drawn anew.

        ``scores`` are the pool's normal scores. The result holds (draw * row, ...) arrays by name.
        A quantity is a channel that is no class.
        """
        donors = pool.donors[draws]  # (draw, row)
        recipients = np.tile(np.arange(len(pool.rows)), len(donors))
        arrays = {name: array[recipients] for name, array in pool.values.items()}

        # One matrix product gives the linear part of every quantity's residual.
        # The weights are (patch mean or deviation, quantity, channel).
        weights = np.concatenate([self.fits[unit].weights for unit in units], axis=1)
        linear_parts = iter(scores.weighted_sums(weights))
        for unit in units:
            fit = self.fits[unit]
            drawing = _Drawing(fit, scores, donors, arrays)
            if unit in self.class_donors:
                class_donors = self.class_donors[unit]
                chosen_candidates = self._choose_class_donors(class_donors, pool, scores, draws)
                drawing.draw_classes(class_donors, chosen_candidates)
            for position in range(len(fit.quantities)):
                drawing.draw_quantity(position, next(linear_parts))
        return arrays

    def _choose_class_donors(
        self, class_donors: ClassDonors, pool: Pool, scores: PoolScores, draws: slice
    ) -> np.ndarray:
        """Return the (draw, row) candidate point that gives its classes to each row.

        A row takes its nearest candidates in turn, from a random start. Each is a candidate's
        number, or -1 for none.
        """
        salt = np.random.default_rng(self.seed).integers(2**63)
        random_keys = pd.util.hash_array(pool.labels.astype(np.int64) ^ salt)
        nearest = class_donors.nearest(scores, pool.rows, random_keys)  # (row, neighbour)
        n_rows, n_neighbours = nearest.shape
        first_choices = (random_keys % np.uint64(2**31)).astype(int)
        choices = np.arange(len(pool.donors))[draws, None] + first_choices  # (draw, row)
        return nearest[np.arange(n_rows), choices % n_neighbours]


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
        """Prepare to draw one feature anew into the ``arrays`` of (draw * row) made-up rows.

        ``scores`` are the pool's normal scores, and ``donors`` are (draw, row) positions in it.
        """
        self.fit = fit
        self.pool_scores = scores
        self.donors = donors
        self.made_up_arrays = arrays
        self.n_rows = donors.shape[1]
        self._channels_read_by_ties = set().union(
            *(tie.channels for tie in fit.ties if tie is not None)
        )
        self._new_scores_by_channel: dict[int, Patches] = {}  # of those, once they are drawn
        self._class_effects: list[np.ndarray] = []  # of the new classes, on each residual

    def draw_classes(self, class_donors: ClassDonors, chosen_candidates: np.ndarray) -> None:
        """Write the classes of the (draw, row) candidates, and note how quantities must follow.

        The feature's quantities are its channels that are no class. The change in the classes
        shifts each one's residual, by a (draw, row, cell) class effect.
        """
        if not self.fit.quantities:
            class_donors.give(self.made_up_arrays, chosen_candidates.ravel())
            return
        class_channel_numbers = class_donors.odds.class_channel_numbers
        channels = [self.pool_scores.channels[number] for number in class_channel_numbers]
        weights = self.fit.weights[:, :, class_channel_numbers]
        sums_before = PoolScores(channels, self.made_up_arrays).weighted_sums(weights)
        class_donors.give(self.made_up_arrays, chosen_candidates.ravel())
        new_scores = PoolScores(channels, self.made_up_arrays)
        for before, after in zip(sums_before, new_scores.weighted_sums(weights), strict=True):
            self._class_effects.append((after - before).reshape(*chosen_candidates.shape, -1))
        for number, cells in zip(class_channel_numbers, new_scores.cells, strict=True):
            self._remember(number, cells.reshape(*chosen_candidates.shape, -1))

    def draw_quantity(self, position: int, linear_part: np.ndarray) -> None:
        """Write new values of the feature's numeric channel at this position among its quantities.

        ``linear_part`` is the (row, cell) weighted sum of all the channels' scores. It is the
        channel's residual or, if the channel has a tie, what must be added to its score given that.
        """
        number, tie = self.fit.quantities[position], self.fit.ties[position]
        own_scores = self.pool_scores.cells[number]  # (row, cell)
        if tie is None:
            residuals = linear_part + 0 * own_scores  # so that they are missing where the cell is
            new_scores = self._with_donors_residuals(position, own_scores, residuals)
        else:
            new_scores = self._with_donors_residuals_given_tie(
                tie, position, own_scores, linear_part
            )
        self._remember(number, new_scores)
        _write(self.pool_scores.channels[number], self.made_up_arrays, new_scores)

    def _with_donors_residuals(
        self, position: int, scores: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        """Return (draw, row, cell) scores in which each row has its donor's residual.

        ``scores`` and ``residuals`` are (pool row, cell), for the feature's numeric channel at this
        ``position``. A class effect is what the feature's new classes add to that residual.
        """
        exchanged = residuals[self.donors]
        exchanged += scores[: self.n_rows] - residuals[: self.n_rows]
        if self._class_effects:
            exchanged -= self._class_effects[position]
        return exchanged

    def _with_donors_residuals_given_tie(
        self, tie: Tie, position: int, scores: np.ndarray, linear_part: np.ndarray
    ) -> np.ndarray:
        """Return (draw, row, cell) normal scores in which each row has its donor's residual.

        ``scores`` are the (pool row, cell) ones of the feature's numeric channel at this
        ``position``. The tie's forecast of their mean and spread is taken out first, and put back
        last. The ``untied`` scores plus ``linear_part`` are the residuals.
        """
        forecast = tie.forecast(self.pool_scores.patches)
        untied = tie.untied(scores, forecast)
        exchanged = self._with_donors_residuals(position, untied, untied + linear_part)
        if tie.channels.isdisjoint(self._new_scores_by_channel):
            return tie.tied(exchanged, forecast.of_first(self.n_rows))
        return tie.tied(exchanged, tie.forecast(self._current_patches))

    def _current_patches(self, number: int) -> Patches:
        """Return a channel's scores in the made-up rows: new once drawn, and else the row's."""
        if number in self._new_scores_by_channel:
            return self._new_scores_by_channel[number]
        return self.pool_scores.patches(number).of_rows(slice(self.n_rows))

    def _remember(self, number: int, new_scores: np.ndarray) -> None:
        """Keep a channel's new (draw, row, cell) scores, if a later channel is tied to it."""
        if number in self._channels_read_by_ties:
            own_scores = self.pool_scores.cells[number][: self.n_rows]  # (row, cell)
            cells = np.where(np.isnan(new_scores), own_scores, new_scores)
            self._new_scores_by_channel[number] = Patches.of(
                self.pool_scores.channels[number].patch_shape, cells
            )


def _write(channel: Channel, arrays: Mapping[str, StoredValues], scores: np.ndarray) -> None:
    """Write a channel's values at these scores. Where a score is NaN, the cell stays as it is.

    ``arrays`` are the made-up rows by name, and ``scores`` are (draw, row, cell).
    """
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
    """Sort the units into lists that share no channel, as a made-up row holds one value of each.

    ``channels_of_units`` has each unit's channel numbers, and the result holds units' numbers.
    """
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
