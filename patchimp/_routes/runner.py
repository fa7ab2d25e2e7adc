"""Predict one model's swaps by its shortcut, and directly wherever the shortcut declines."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.pool import Feed, Pool, Swap, no_tick
from patchimp._inputs.units import Unit
from patchimp._routes.bound_model import BoundModel
from patchimp._routes.direct import Direct
from patchimp._routes.expected import check_reproduced
from patchimp._routes.rounding import agree, keep_unchanged, rounding
from patchimp._routes.route import Predictions, Route, SharingRoute, Unsupported, WalkingRoute
from patchimp._routes.validity import check_valid


@dataclass(frozen=True, eq=False)
class Runner:
    """A model that has passed its trial, with its routes. `trial.try_model` makes one."""

    bound: BoundModel
    units: Sequence[Unit]
    route_numbers: Mapping[int, int]  # the routes' number for each unit that reaches the model
    sample_predictions: np.ndarray  # (row, output): what the model predicted for its sample
    expected: np.ndarray | None  # (scored row, output): what the user says that it must predict
    direct: Direct
    shortcut: Route | None = None

    @property
    def route_name(self) -> str:
        return (self.shortcut or self.direct).name

    @property
    def takes_turns(self) -> bool:
        """Whether only one thread at a time can predict with it."""
        return self.shortcut is None and not self.bound.adapter.thread_safe

    def with_inputs(self, inputs: BoundInputs) -> "Runner":
        """Return the same runner, for pools from which these inputs make the same arguments."""
        return replace(self, bound=replace(self.bound, inputs=inputs))

    def check_same_here(self) -> None:
        """Refuse a worker on which the model predicts other values than it did for the client."""
        predicted_here = self.direct.predict_unswapped(self.bound.sample_arguments())
        tolerance = rounding(self.sample_predictions, self.bound.rounding_share)
        if not agree(predicted_here, self.sample_predictions, tolerance):
            raise PatchimpError(
                f"Model {self.bound.name!r} predicts other values here than on the client. Install "
                "the same versions of its libraries and its own code on both."
            )

    def check_expected(self, pool: Pool) -> None:
        """Refuse a model that does not give what the user expects for a pool's scored rows."""
        if self.expected is None:
            return
        bound = self.bound
        is_scored = np.isin(pool.rows, bound.rows)
        positions_among_scored = np.searchsorted(bound.rows, pool.rows[is_scored])
        check_reproduced(
            bound.name,
            predicted=bound.predict_unswapped(pool)[is_scored],
            expected=self.expected[positions_among_scored],
            labels=pool.labels[is_scored],
            spread=self.expected.std(),
            rounds_coarsely=bound.adapter.rounds_coarsely,
        )

    def predict(self, pool: Pool, swaps: Sequence[Swap] | None = None) -> np.ndarray:
        """Return (case, row, output) predictions: the baseline, and then each swap's draws.

        By default each unit is swapped alone.
        """
        if swaps is None:
            swaps = [(unit,) for unit in range(len(self.units))]
        route_swaps = [self._route_swap(swap) for swap in swaps]
        # The positions of the swaps that change anything that the model is given.
        reaching_positions = [number for number, route_swap in enumerate(route_swaps) if route_swap]
        reaching_swaps = [route_swaps[number] for number in reaching_positions]
        feed = self.bound.inputs.feed(pool)
        baseline, swapped = self._predict_feed(feed, reaching_swaps, pool)

        case_count = 1 + len(swaps) * feed.draws
        cases = np.empty((case_count, *baseline.shape), self.sample_predictions.dtype)
        cases[0] = baseline
        by_swap = cases[1:].reshape(len(swaps), feed.draws, *baseline.shape)
        if len(reaching_positions) < len(swaps):
            by_swap[:] = baseline  # which is what a swap gives that does not reach the model
        by_swap[reaching_positions] = swapped
        is_own_donor = feed.donors == np.arange(feed.size)
        if is_own_donor.any():
            np.copyto(by_swap, cases[0], where=is_own_donor[..., None])

        swapped_names = [self._names_in(swap) for swap in swaps]
        check_valid(self.bound.outputs, cases, pool.labels, swapped_names)
        return cases

    def walk(self, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """Return the (draw, way, step, row, output) walks of `WalkingRoute.walk`.

        ``orders`` is (draw, unit), and lists every unit. The routes know only the units that
        reach the model, by other numbers; the rest have the number -1.
        """
        route_number_by_unit = np.full(len(self.units), -1)
        route_number_by_unit[list(self.route_numbers)] = list(self.route_numbers.values())
        reaches_model = route_number_by_unit[orders] >= 0  # (draw, place in the order)
        route_orders = route_number_by_unit[orders][reaches_model].reshape(len(orders), -1)

        walks = self._walk_feed(self.bound.inputs.feed(pool), route_orders, pool)
        row_count, output_count = walks.shape[-2:]
        check_valid(self.bound.outputs, walks.reshape(-1, row_count, output_count), pool.labels)
        if reaches_model.all():
            return walks
        # The step of a unit that does not reach the model repeats the step before it.
        route_steps = np.pad(reaches_model.cumsum(axis=1), ((0, 0), (1, 0)))
        return np.stack(
            [walk.take(steps, axis=1) for walk, steps in zip(walks, route_steps, strict=True)]
        )

    def exact_shares(self, pool: Pool) -> np.ndarray | None:
        """Return the (draw, unit, row, output) shares of `SharingRoute.shares`, for every unit.

        It is None unless the shortcut gives them for every row.
        """
        if not isinstance(self.shortcut, SharingRoute):
            return None
        try:
            with self.bound.thread_settings():
                route_shares = self.shortcut.shares(self.bound.inputs.feed(pool), pool.tick)
        except Unsupported:
            return None
        if np.isnan(route_shares).any():
            return None
        pool.count_predictions(asked=pool.donors.size, by_shortcut=pool.donors.size)
        return self.for_every_unit(route_shares)

    def for_every_unit(self, shares: np.ndarray) -> np.ndarray:
        """Add zeros to a route's (..., unit, row, output) shares for units that it never sees."""
        *leading_axes, route_unit_count, row_count, output_count = shares.shape
        if route_unit_count == len(self.units):
            return shares
        widened = np.zeros((*leading_axes, len(self.units), row_count, output_count), shares.dtype)
        widened[..., list(self.route_numbers), :, :] = shares
        return widened

    def _route_swap(self, swap: Swap) -> Swap:
        """Return the units of a swap that reach the model, as its routes number them."""
        return tuple(self.route_numbers[unit] for unit in swap if unit in self.route_numbers)

    def _names_in(self, swap: Swap) -> list[str]:
        """Return the names of a swap's units."""
        return [self.units[unit].name for unit in swap]

    def _predict_feed(self, feed: Feed, route_swaps: list[Swap], pool: Pool) -> Predictions:
        """Predict by the shortcut if there is one, and count the work in the feed's pool.

        What a shortcut leaves as NaN is predicted directly. ``route_swaps`` number their units
        as the routes do.
        """
        pool.count_predictions(asked=len(route_swaps) * feed.donors.size)
        if self.shortcut is not None and route_swaps:
            with suppress(Unsupported), self.bound.thread_settings():
                offered = self.shortcut.predict(feed, route_swaps, pool.tick)
                is_offered = ~np.isnan(offered.swapped[..., 0])
                pool.count_predictions(by_shortcut=int(is_offered.sum()))
                self._fill_declined(offered, feed, route_swaps)
                return offered
        return self.direct.predict(feed, route_swaps, pool.tick)

    def _fill_declined(self, offered: Predictions, feed: Feed, route_swaps: list[Swap]) -> None:
        """Predict directly, and write into a shortcut's predictions, whatever it left as NaN."""
        baseline, swapped = offered  # (row, output) and (swap, draw, row, output)
        is_declined = np.isnan(swapped).any(axis=(1, 3))  # (swap, row)
        is_declined |= np.isnan(baseline).any(axis=1)
        if not is_declined.any():
            return
        swap_numbers = np.flatnonzero(is_declined.any(axis=1))
        declined_rows = np.flatnonzero(is_declined.any(axis=0))
        declined_swaps = [route_swaps[number] for number in swap_numbers]
        by_model = self.direct.predict(feed.subset(declined_rows), declined_swaps, no_tick)

        baseline[declined_rows] = np.where(
            np.isnan(baseline[declined_rows]), by_model.baseline, baseline[declined_rows]
        )
        declined_index = np.ix_(swap_numbers, np.arange(feed.draws), declined_rows)
        swapped[declined_index] = keep_unchanged(
            by_model.swapped, unswapped=by_model.baseline, baseline=baseline[declined_rows]
        )

    def _walk_feed(self, feed: Feed, route_orders: np.ndarray, pool: Pool) -> np.ndarray:
        """Walk by the shortcut if there is one, and count the work in the feed's pool.

        The walks are (draw, way, step, row, output), and the orders (draw, unit) as the routes
        number the units. A pair that the shortcut leaves as NaN is walked directly.
        """
        pool.count_predictions(asked=feed.donors.size)
        walks = None
        if isinstance(self.shortcut, WalkingRoute):
            with suppress(Unsupported), self.bound.thread_settings():
                walks = self.shortcut.walk(feed, route_orders, pool.tick)
        if walks is None:
            return self.direct.walk(feed, route_orders, pool.tick)

        for draw, walks_of_draw in enumerate(walks):  # (way, step, row, output)
            is_declined = np.isnan(walks_of_draw).any(axis=(0, 1, 3))
            pool.count_predictions(by_shortcut=int((~is_declined).sum()))
            if is_declined.any():
                declined_pairs = feed.subset(np.flatnonzero(is_declined), slice(draw, draw + 1))
                by_model = self.direct.walk(declined_pairs, route_orders[[draw]], no_tick)
                walks_of_draw[:, :, is_declined] = by_model[0]
        return walks
