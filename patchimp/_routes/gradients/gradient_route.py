"""Each unit's share of the difference between a row's prediction and its donor's."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from patchimp._core.arrays import even_slices, even_step
from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.pool import Feed, Swap, Tick, no_tick
from patchimp._routes.gradients.path import PLACES, Path, jittered_places
from patchimp._routes.gradients.reading import reading_weights
from patchimp._routes.gradients.sums import Sums
from patchimp._routes.rounding import agree, rounding
from patchimp._routes.route import Predictions, Unsupported
from patchimp._routes.runner import Runner

logger = logging.getLogger("patchimp")

_MOST_GRADIENT_BYTES = 64 << 20  # in one batch
_BUILDING = threading.Lock()


class Shares(NamedTuple):
    # Over all units they add up to the row's prediction minus the donor's, but for a small gap.
    by_unit: np.ndarray  # (draw, unit, row, output)
    # The size of each cell's share once the draws are averaged, as a weighted sum over the rows.
    by_cell: np.ndarray  # (unit, *window, output)


class GradientRoute:
    """Gives `shares` that are near those of swaps but not equal, so it is never chosen unasked."""

    def __init__(self, runner: Runner, seed: int, accelerate: bool) -> None:
        self._runner, self._seed, self.name = runner, seed, "direct"
        self._adapter: Any = runner.bound.adapter
        self._sample = runner.bound.inputs.feed(runner.bound.sample)
        self._cells = [runner.bound.inputs.cells(unit) for unit in runner.units]
        self.sums = Sums(runner.bound.inputs, self._cells, self._sample)
        try:
            plain = self._check()
        except Unsupported as reason:
            raise PatchimpError(
                f"estimator='gradients' cannot explain model {runner.bound.name!r}, as {reason}. "
                "Use estimator='swaps', which works with every model."
            ) from reason
        if accelerate:
            self._try_to_cut(plain)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_path": None}

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        raise Unsupported("it makes no swaps")

    def shares(self, feed: Feed, tick: Tick) -> np.ndarray:
        return self.explain(feed, tick).by_unit[:, list(map(bool, self._cells))]

    def explain(
        self, feed: Feed, tick: Tick, window: tuple[int, ...] = (), weights: Any = None
    ) -> Shares:
        """For all the runner's units; by cell only if there is a window, and the rows' weights."""
        with _BUILDING:
            self._path: Path = self._path or self._new_path(cut=self.name != "direct")
        # All rows share a draw's places, so that it does not matter how they are cut into feeds.
        places = jittered_places(feed.draws, self._seed)
        width, pairs = self._runner.bound.outputs.width, self._batch_pairs()
        by_unit = np.empty((feed.draws, len(self._cells), feed.size, width), np.float32)
        by_cell = np.zeros((len(self._cells), *window, width))
        draws = even_step(feed.draws, pairs)
        for rows in even_slices(feed.size, pairs // draws):
            cells = np.zeros((width, rows.stop - rows.start, *by_cell.shape[:-1]), np.float32)
            for some in even_slices(feed.draws, draws):
                for output, terms in enumerate(self._terms(feed, rows, some, places)):
                    by_unit[some, :, rows, output] = self.sums.by_unit(terms)
                    if window:
                        self.sums.add_by_cell(terms, cells[output])
                tick(PLACES * feed.donors[some, rows].size)
            if window:
                by_cell += np.einsum("r,oruyx->uyxo", weights[rows] / feed.draws, np.abs(cells))
        if not np.isfinite(by_unit).all():
            raise PatchimpError(
                f"Model {self._runner.bound.name!r} has no finite gradient between some points. "
                "The likely cause is missing cells in its inputs: fill them as in training, with "
                "Inputs(fill=...), or use estimator='swaps'."
            )
        return Shares(by_unit, by_cell)

    def _batch_pairs(self) -> int:
        runner = self._runner
        most = _MOST_GRADIENT_BYTES // (runner.bound.inputs.row_bytes * runner.bound.outputs.width)
        return max(min((runner.bound.batch_size or self._path.batch_rows) // PLACES, most), 1)

    def _terms(
        self, feed: Feed, rows: slice, draws: slice, places: np.ndarray
    ) -> Iterator[list[np.ndarray]]:
        """For each output, each argument's (draw, row, channel, cell) shares."""
        size, conformed = rows.stop - rows.start, self._adapter.conformed
        filled = rows.start + np.minimum(np.arange(self._path.batch_for(size)), size - 1)
        donors = feed.donors[draws, filled]
        own = [np.asarray(each).take(filled, 0) for each in feed.arguments]
        given = [np.asarray(each).take(donors.ravel(), 0) for each in feed.arguments]
        found = self._path(conformed(own), conformed(given), places[draws].T.astype(np.float32))
        changes = [a - b.reshape(-1, *a.shape) for a, b in zip(own, given, strict=True)]
        for gradients in found:
            terms = (
                np.moveaxis(change * gradient.reshape(change.shape), axis + 1, 2)[:, :size]
                for change, gradient, axis in zip(
                    changes, gradients, feed.channel_axes, strict=True
                )
            )
            yield [term.reshape(*term.shape[:3], -1) for term in terms]

    def _new_path(self, cut: bool) -> Path:
        name = self._adapter.framework
        module = import_module(f"patchimp._routes.gradients.{name.lower()}")
        return getattr(module, f"{name}Path")(self._adapter, self._sample, self._weights, cut)

    def _trial(self) -> np.ndarray:
        feed = replace(self._sample, donors=self._sample.donors[:1, :8])
        return self.explain(feed, no_tick).by_unit

    def _check(self) -> np.ndarray:
        """Refuse a model whose gradients cannot explain it. Returns the shares of a few rows."""
        runner, sample = self._runner, self._sample
        if getattr(self._adapter, "framework", None) not in ("Torch", "Keras"):
            raise Unsupported("it is neither a PyTorch module nor a Keras model")
        if self._adapter.fixed_rows:
            raise Unsupported("its batch size is fixed")
        whole = [part.name for part in runner.bound.inputs.parts if part.holds_codes]
        whole = whole or [own.name for own in self._adapter.declared if "float" not in own.dtype]
        if whole:
            raise Unsupported(f"its input {listing(whole)} takes whole numbers")
        raw = self._adapter(*[argument.copy() for argument in sample.arguments])
        self._weights = reading_weights(runner.bound.outputs, raw)
        self._path = self._new_path(cut=False)
        try:
            shares = self._trial()
        except PatchimpError:
            raise
        except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
            raise Unsupported(f"it cannot be differentiated ({error!s:.200})") from error
        flat = np.flatnonzero(~shares.any(axis=(0, 2, 3))).tolist()
        if stepped := [runner.units[unit].name for unit in flat if self._only_steps(unit)]:
            raise Unsupported(f"it uses {listing(stepped)} in a way that has no gradient")
        return shares

    def _only_steps(self, unit: int) -> bool:
        """Whether swapping a unit changes predictions with no gradient on the way, as codes do."""
        sample, reference = self._sample, self._runner.reference
        swapped = [np.array(each) for each in sample.arguments]
        for position, cells in self._cells[unit].items():
            own = np.moveaxis(swapped[position], sample.channel_axes[position], 1)
            own[:, cells.channels] = own[sample.donors[0]][:, cells.channels]
        if agree(self._runner.direct.plain(swapped), reference, rounding(reference)):
            return False
        pairs = tuple(map(np.concatenate, zip(sample.arguments, swapped, strict=True)))
        feed = Feed(pairs, sample.channel_axes, sample.size + np.arange(sample.size)[None])
        return not self.explain(feed, no_tick).by_unit.any()

    def _try_to_cut(self, plain: np.ndarray) -> None:
        whole = self._path
        try:
            self._path = self._new_path(cut=True)
            if not agree(self._trial(), plain, 0.01 * np.abs(plain).max()):
                raise Unsupported("its shortcut gave other gradients than the model")
            self.name = "first_layer"
        except Exception as reason:  # such as a fused step that only runs forwards
            logger.info("Model %r is differentiated whole, as %s.", self._runner.bound.name, reason)
            self._path = whole
