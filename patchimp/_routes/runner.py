"""One model, checked and ready to predict feeds by the fastest route that is right."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.pool import Argument, Feed, Pool, Swap, no_tick
from patchimp._inputs.units import Unit
from patchimp._metrics.class_outputs import check_reading
from patchimp._metrics.scale import Scale
from patchimp._models.adapters.base import Adapter
from patchimp._models.outputs import Outputs
from patchimp._routes import probes
from patchimp._routes.choice import find_shortcut
from patchimp._routes.direct import Direct
from patchimp._routes.route import Predictions, Route, Unsupported, Workload
from patchimp._routes.validity import check_valid

logger = logging.getLogger("patchimp")


def _thread_settings() -> Callable[[], AbstractContextManager[Any]]:
    """scikit-learn's `set_config` holds for one thread, yet decides what a pipeline passes on."""
    sklearn = sys.modules.get("sklearn")
    if sklearn is None or (output := sklearn.get_config()["transform_output"]) == "default":
        return nullcontext
    return partial(sklearn.config_context, transform_output=output)


@dataclass(eq=False)
class Runner:
    name: str
    adapter: Adapter
    inputs: BoundInputs
    outputs: Outputs
    rows: np.ndarray  # the positions in the store that it is scored on, sorted
    sample: Pool  # the first few of them
    batch_size: int | None
    expected: np.ndarray | None = None  # the outputs that it must give for its rows
    shortcut: Route | None = None
    settings: Callable[[], AbstractContextManager[Any]] = field(default_factory=_thread_settings)

    def probe(self) -> None:
        """Refuse a model that cannot be measured, and note what it predicts."""
        batch_rows = self.batch_size or max(1, self.adapter.batch_bytes // self.inputs.row_bytes)
        self.direct = Direct(self._call, [], batch_rows)
        arguments = self._sample_arguments()
        with probes.explained_failure(self.name, arguments):
            self.reference = self.direct.plain(arguments)
        self.check_values(self.reference[None], self.sample.labels)
        if self.outputs.kind != "continuous":
            check_reading(self.name, self.scale, self.reference)
        probes.check_repeatable(self.name, self.direct, arguments, self.reference, self._rounding)

    @property
    def scale(self) -> Scale:
        return self.outputs.scale

    @property
    def _rounding(self) -> float:
        return probes.share_for(self.adapter.rounds_coarsely)

    @property
    def route(self) -> str:
        return (self.shortcut or self.direct).name

    def prepare(self, units: Sequence[Unit], predictions: float) -> None:
        """Make ready for swaps of these units, with a shortcut if so many predictions repay one."""
        if self.inputs.layout == "table" and any(unit.rings is not None for unit in units):
            self.inputs = replace(self.inputs, tabulates_late=True)
        self.units = units
        cells = {n: own for n, unit in enumerate(units) if (own := self.inputs.cells(unit))}
        self._route_number = {number: own for own, number in enumerate(cells)}
        self.direct = replace(self.direct, units=list(cells.values()))
        if predictions and cells and not self.inputs.tabulates_late:
            self.shortcut = self._checked_shortcut(predictions)

    def _checked_shortcut(self, predictions: float) -> Route | None:
        sample = self.inputs.feed(self.sample)
        units, keeps_sums = self.direct.units, self.outputs.function is None
        workload = Workload(sample, units, self.outputs, self.batch_size, predictions, keeps_sums)
        # Two full calls beat nine small ones, if a call costs more than its rows do.
        direct = replace(self.direct, fewest_calls=1 if self.inputs.layout == "table" else 8)
        try:
            shortcut = find_shortcut(self.adapter, workload)
            if shortcut and not probes.shortcut_holds(
                shortcut, direct, workload, self.reference, self._rounding
            ):
                raise Unsupported("its shortcut gave other answers than the model")
            return shortcut
        except Unsupported as reason:
            logger.info("Model %r is called directly, as %s.", self.name, reason)
        except Exception as error:
            warn(
                f"The shortcut for model {self.name!r} broke ({error!r:.200}), perhaps with a new "
                "release of its library. The model is called directly, which is right but slower. "
                "Pass accelerate=False to skip the attempt."
            )
        return None

    def behaviour(self) -> list[np.ndarray]:
        """Predictions that would show a change in the model."""
        return [self.reference, probes.response_to_noise(self.direct, self._sample_arguments())]

    def check_same_here(self) -> None:
        """On a worker: that the model runs there, and gives what it gave the client."""
        found = self.direct.plain(self._sample_arguments())
        if not probes.agree(found, self.reference, probes.rounding(self.reference, self._rounding)):
            raise PatchimpError(
                f"Model {self.name!r} predicts other values here than on the client. Install the "
                "same versions of its libraries and its own code on both."
            )

    def plain(self, pool: Pool) -> np.ndarray:
        """The model's own (row, output) for a pool's rows as they are."""
        return self.direct.predict(self.inputs.feed(pool), [], no_tick).baseline

    def check_expected(self, pool: Pool) -> None:
        if self.expected is None:
            return
        found, expected = self.plain(pool), self.expected[np.searchsorted(self.rows, pool.rows)]
        labels, spread = pool.labels, self.expected.std()
        share = probes.share_for(self.adapter.rounds_coarsely, 1e-4)
        wrong = ~np.isclose(found, expected, rtol=1e-4, atol=share * spread).all(axis=1)
        if wrong.any():
            raise PatchimpError(
                f"Model {self.name!r} does not reproduce `expected` at points "
                f"{listing(labels[wrong])}: it gives {found[wrong][0].squeeze()} for "
                f"{expected[wrong][0].squeeze()}. Check its weights, the order and scaling of its "
                "channels, and that `expected` is its raw output in the data's row order, made "
                "on the same kind of device."
            )

    def predict(self, pool: Pool, swaps: Sequence[Swap] | None = None) -> np.ndarray:
        """(case, row, output): the baseline, then each swap's draws. By default, of each unit."""
        swaps = [(number,) for number in range(len(self.units))] if swaps is None else swaps
        received = {at: own for at, swap in enumerate(swaps) if (own := self.received(swap))}
        feed = self.inputs.feed(pool)
        baseline, swapped = self._predictions(feed, list(received.values()), pool)
        cases = np.empty((1 + len(swaps) * feed.draws, *baseline.shape), self.reference.dtype)
        # A swap that does not reach the model gives the baseline.
        cases[: 1 if len(received) == len(swaps) else None] = baseline
        by_draw = cases[1:].reshape(len(swaps), feed.draws, *baseline.shape)
        by_draw[list(received)] = swapped
        if (alone := feed.donors == np.arange(feed.size)).any():
            np.copyto(by_draw, cases[0], where=alone[..., None])
        self.check_values(cases, pool.labels, swaps)
        return cases

    def walk(self, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """A `Route`'s (draw, 2, step, row, output), for (draw, unit) orders of all the units."""
        numbers = np.array([self._route_number.get(unit, -1) for unit in range(len(self.units))])
        reaches = numbers[orders] >= 0
        own = numbers[orders][reaches].reshape(len(orders), -1)
        feed = self.inputs.feed(pool)
        pool.totals["asked"] += feed.donors.size
        if (walks := self._offered("walk", feed, own, pool.tick)) is None:
            walks = self.direct.walk(feed, own, pool.tick)
        else:
            for draw, declined in enumerate(np.isnan(walks).any(axis=(1, 2, 4))):
                pool.totals["by_shortcut"] += int((~declined).sum())
                if declined.any():
                    pairs = feed.subset(np.flatnonzero(declined), slice(draw, draw + 1))
                    walks[draw][:, :, declined] = self.direct.walk(pairs, own[[draw]], no_tick)[0]
        self.check_values(walks.reshape(-1, *walks.shape[3:]), pool.labels)
        if reaches.all():
            return walks
        steps = np.pad(reaches.cumsum(axis=1), ((0, 0), (1, 0)))
        return np.stack([walk.take(at, axis=1) for walk, at in zip(walks, steps, strict=True)])

    def exact_shares(self, pool: Pool) -> np.ndarray | None:
        """A `Route`'s (draw, unit, row, output) shares for all the units, if it has them all."""
        if not hasattr(self.shortcut, "shares"):
            return None
        own = self._offered("shares", self.inputs.feed(pool), pool.tick)
        if own is None or np.isnan(own).any():
            return None
        pool.totals.update(asked=pool.donors.size, by_shortcut=pool.donors.size)
        shares = np.zeros((len(own), len(self.units), *own.shape[2:]), own.dtype)
        shares[:, list(self._route_number)] = own
        return shares

    def _offered(self, what: str, *arguments: Any) -> np.ndarray | None:
        """The answer to one of the calls that a shortcut may lack or decline."""
        if hasattr(self.shortcut, what):
            with suppress(Unsupported), self.settings():
                return getattr(self.shortcut, what)(*arguments)
        return None

    def received(self, swap: Swap) -> Swap:
        """The units of a swap that reach the model, as its routes number them."""
        return tuple(self._route_number[unit] for unit in swap if unit in self._route_number)

    def _predictions(self, feed: Feed, swaps: list[Swap], pool: Pool) -> Predictions:
        pool.totals["asked"] += len(swaps) * feed.donors.size
        if self.shortcut is not None and swaps:
            with suppress(Unsupported), self.settings():
                found = self.shortcut.predict(feed, swaps, pool.tick)
                pool.totals["by_shortcut"] += int((~np.isnan(found.swapped[..., 0])).sum())
                return self._completed(found, feed, swaps)
        return self.direct.predict(feed, swaps, pool.tick)

    def _completed(self, predictions: Predictions, feed: Feed, swaps: list[Swap]) -> Predictions:
        """Predict directly whatever the shortcut declined."""
        baseline, swapped = predictions
        declined = np.isnan(swapped).any(axis=(1, 3)) | np.isnan(baseline).any(axis=1)
        if not declined.any():
            return predictions
        chosen, rows = np.flatnonzero(declined.any(axis=1)), np.flatnonzero(declined.any(axis=0))
        own, found = self.direct.predict(feed.subset(rows), [swaps[n] for n in chosen], no_tick)
        baseline[rows] = np.where(np.isnan(baseline[rows]), own, baseline[rows])
        # The routes round differently, and no change must stay no change.
        cells = np.ix_(chosen, np.arange(feed.draws), rows)
        swapped[cells] = np.where(found == own, baseline[rows], found)
        return predictions

    def _call(self, arguments: Sequence[Argument]) -> np.ndarray:
        rows = len(arguments[0])
        if self.inputs.tabulates_late:
            arguments = [self.inputs.tabulated(arguments)]
        with self.adapter.turns, self.settings():
            return self.outputs(self.adapter(*arguments), rows)

    def _sample_arguments(self) -> Sequence[Argument]:
        return self.inputs.feed(self.sample).arguments

    def check_values(self, cases: np.ndarray, labels: Any, swaps: Sequence[Swap] = ()) -> None:
        """Refuse (case, row, output) predictions that no metric could take."""

        def swapped_in(case: int) -> list[str]:
            swap = swaps[(case - 1) * len(swaps) // (len(cases) - 1)] if case and swaps else ()
            return [self.units[number].name for number in swap]

        check_valid(self.outputs, cases, labels, swapped_in)
