"""One model, checked and ready to predict blocks by the fastest route that is right."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask.utils import SerializableLock

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics import Scale
from patchimp._metrics.misreading import NOT_PROBABILITIES, check_reading
from patchimp._models import probes
from patchimp._models.adapters.base import Adapter, Workload
from patchimp._models.direct import Direct
from patchimp._models.feed import Feed
from patchimp._models.outputs import Outputs
from patchimp._models.route import Argument, Block, Predictions, Route, Tick
from patchimp._models.sharing import SpotCheck, shares_threads
from patchimp._swaps import Replacement

logger = logging.getLogger("patchimp")
_TURNS = SerializableLock("patchimp")  # one for all models, as two may wrap the same


@dataclass(frozen=True)
class Sample:
    """The first few scored rows."""

    sources: Mapping[str, Any]
    labels: np.ndarray

    @property
    def donors(self) -> np.ndarray:
        size = len(self.labels)
        return np.roll(np.arange(size), size // 2)[None]


class Runner:
    """Gives (case, row, output) for a block: the baseline, then each replacement's draws."""

    def __init__(
        self,
        adapter: Adapter,
        feed: Feed,
        outputs: Outputs,
        scale: Scale,
        replacements: Sequence[Replacement],
        batch_size: int | None,
    ) -> None:
        self.name = outputs.model
        self.adapter, self.feed, self.scale = adapter, feed, scale
        self.outputs = replace(outputs, scores=scale.name == "scores")
        self.batch_size = batch_size
        self.names = [replacement.name for replacement in replacements]
        swaps = [feed.swap(replacement) for replacement in replacements]
        self.received = np.flatnonzero([bool(swap) for swap in swaps])
        batch_rows = batch_size or max(1, adapter.batch_bytes // feed.row_bytes)
        self.direct = Direct(self._call, [swap for swap in swaps if swap], batch_rows)
        self.shortcut: Route | None = None
        self.turns: AbstractContextManager[Any] = nullcontext()
        self.on_trial = False  # it shares threads, but is not known to be safe
        self.settings = _thread_settings()

    @property
    def route(self) -> str:
        return (self.shortcut or self.direct).name

    def probe(self, sample: Sample, threads: bool) -> None:
        """Refuse a model that cannot be measured, and note how it behaves."""
        self.sample = sample
        arguments = self._sample_arguments()
        self.reference = probes.first_call(self.name, self.direct, arguments)
        self._check_values(self.reference[None], sample.labels, 1)
        if self.outputs.kind != "continuous":
            check_reading(self.name, self.scale, self.reference)
        self.row_seconds = probes.check_repeatable(
            self.name, self.direct, arguments, self.reference
        )
        if not self.adapter.thread_safe:
            self.on_trial = threads and shares_threads(self.direct, arguments, self.reference)
            self.turns = self.turns if self.on_trial else _TURNS

    def look_for_shortcut(self, rows: int, draws: int, insist: bool) -> None:
        if self.feed.tabulates_late or not self.direct.swaps:
            return
        block = self.feed.block(self.sample.sources, self.sample.donors)
        seconds = np.inf if insist else self.row_seconds * rows * draws * len(self.direct.swaps)
        workload = Workload(block, self.direct.swaps, rows, self.outputs, self.batch_size, seconds)
        try:
            shortcut = self.adapter.shortcut(workload)
            # Two full calls beat nine small ones, if a call costs more than its rows do.
            stacked = replace(self.direct, fewest_calls=1 if self.feed.layout == "table" else 8)
            if shortcut and probes.shortcut_holds(shortcut, stacked, block, self.reference):
                self.shortcut = shortcut
            elif shortcut:
                logger.info("Model %r runs direct: its shortcut gave other answers.", self.name)
        except Exception:  # whatever stops a shortcut, the direct route is still right
            logger.info("Model %r runs direct: its shortcut failed.", self.name, exc_info=True)

    def behaviour(self) -> list[np.ndarray]:
        """Predictions that would show a change in the model."""
        return [self.reference, probes.response_to_noise(self.direct, self._sample_arguments())]

    def check_same_here(self) -> None:
        """On a worker: that the model runs there, and gives what it gave the client."""
        found = self.direct.plain(self._sample_arguments())
        if not probes.agree(found, self.reference, probes.rounding(self.reference)):
            raise PatchimpError(
                f"Model {self.name!r} predicts other values here than on the client. Install the "
                "same versions of its libraries and its own code on both."
            )

    def check_expected(
        self, sources: Mapping[str, Any], labels: np.ndarray, expected: np.ndarray, spread: float
    ) -> None:
        block = self.feed.block(sources, np.empty((0, len(labels)), int))
        found = self.direct.predict(block, lambda _: None).baseline
        wrong = ~np.isclose(found, expected, rtol=1e-4, atol=1e-4 * spread).all(axis=1)
        if wrong.any():
            raise PatchimpError(
                f"Model {self.name!r} does not reproduce `expected` at points "
                f"{listing(labels[wrong])}: it gives {found[wrong][0].squeeze()} for "
                f"{expected[wrong][0].squeeze()}. Check its weights, the order and scaling of its "
                "channels, and that `expected` is its raw output in the data's row order."
            )

    def predict(
        self, sources: Mapping[str, Any], donors: np.ndarray, labels: np.ndarray, tick: Tick
    ) -> np.ndarray:
        block = self.feed.block(sources, donors)
        if self.shortcut is None:
            baseline, swapped = self._directly(block, tick)
        else:
            with self.settings():
                baseline, swapped = self._completed(self.shortcut.predict(block, tick), block)
        cases = np.empty((1 + len(self.names) * block.draws, *baseline.shape), self.reference.dtype)
        cases[:] = baseline
        cases[1:].reshape(len(self.names), block.draws, *baseline.shape)[self.received] = swapped
        alone = block.donors == np.arange(block.size)
        if alone.any():
            by_draw = cases[1:].reshape(len(self.names), block.draws, *baseline.shape)
            np.copyto(by_draw, cases[0], where=alone[..., None])
        self._check_values(cases, labels, block.draws)
        return cases

    def _directly(self, block: Block, tick: Tick) -> Predictions:
        # The second try may still meet a call that began before turns were taken.
        for _ in range(2 if self.on_trial else 0):
            check = SpotCheck(self.direct, self.reference)
            with suppress(PatchimpError):  # it may have returned another call's rows
                predictions = replace(self.direct, call=check).predict(block, tick)
                if check.passed():
                    return predictions
            logger.info("Model %r takes turns: calls at once disturbed each other.", self.name)
            self.turns = _TURNS
        return self.direct.predict(block, tick)

    def _completed(self, predictions: Predictions, block: Block) -> Predictions:
        """Predict directly whatever the shortcut declined."""
        baseline, swapped = predictions
        declined = np.isnan(swapped).any(axis=(1, 3)) | np.isnan(baseline).any(axis=1)
        if not declined.any():
            return predictions
        baseline, swapped = baseline.copy(), swapped.copy()
        whole = declined.all(axis=1)
        for chosen in (np.flatnonzero(whole), np.flatnonzero(declined.any(axis=1) & ~whole)):
            if not chosen.size:
                continue
            rows = np.flatnonzero(declined[chosen].any(axis=0))
            direct = replace(self.direct, swaps=[self.direct.swaps[n] for n in chosen.tolist()])
            own, found = direct.predict(block.subset(rows), lambda _: None)
            baseline[rows] = np.where(np.isnan(baseline[rows]), own, baseline[rows])
            cells = np.ix_(chosen, np.arange(block.draws), rows)
            # The routes round differently, and no change must stay no change.
            swapped[cells] = np.where(found == own, baseline[rows], found)
        return Predictions(baseline, swapped)

    def _call(self, arguments: Sequence[Argument]) -> np.ndarray:
        rows = len(arguments[0])
        if self.feed.tabulates_late:
            arguments = [self.feed.tabulated(arguments)]
        with self.turns, self.settings():
            return self.outputs(self.adapter(*arguments), rows)

    def _sample_arguments(self) -> list[Argument]:
        block = self.feed.block(self.sample.sources, self.sample.donors)
        return [argument[: block.size] for argument in block.arguments]

    def _check_values(self, cases: np.ndarray, labels: np.ndarray, draws: int) -> None:
        def in_units(values: np.ndarray) -> np.ndarray:
            return self.scale.to_units(values.astype(np.float64))

        def is_valid(values: np.ndarray) -> np.ndarray:
            units = in_units(values)
            is_free = self.outputs.kind == "continuous" or self.outputs.scores
            is_probability = is_free or np.abs(units - 0.5) <= 0.500001
            return (np.isfinite(values) & np.isfinite(units) & is_probability).all(axis=-1)

        if is_valid(np.stack([cases.min(axis=(0, 1)), cases.max(axis=(0, 1))])).all():
            return
        wrong = ~is_valid(cases)
        case = int(wrong.any(axis=1).argmax())
        when = f" once {self.names[(case - 1) // draws]!r} is swapped" if case else ""
        values = cases[case, wrong[case]]
        if not np.isfinite(values).all():
            what, remedy = "non-finite predictions (NaN or infinity)", _MISSING_CELLS
        elif self.outputs.kind == "continuous":
            what, remedy = "predictions that are non-finite in the target's units", _OVERFLOW
        else:
            what, remedy = "probabilities outside 0 to 1", NOT_PROBABILITIES
        raise PatchimpError(
            f"Model {self.name!r} gives {what} at points {listing(np.sort(labels[wrong[case]]))}"
            f"{when}, such as {values[0].squeeze()}. {remedy}"
        )


def _thread_settings() -> Callable[[], AbstractContextManager[Any]]:
    """scikit-learn's `set_config` holds for one thread, yet decides what a pipeline passes on."""
    sklearn = sys.modules.get("sklearn")
    if sklearn is None or (output := sklearn.get_config()["transform_output"]) == "default":
        return nullcontext
    return partial(sklearn.config_context, transform_output=output)


_MISSING_CELLS = (
    "The likely cause is missing or extreme cells in its inputs: fill them with "
    "Inputs(...).fit(store, train), or leave those rows out with `rows`."
)
_OVERFLOW = "Check that `transform` is the space it predicts in; if it is, bound them with `clip`."
