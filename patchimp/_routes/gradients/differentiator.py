"""Each unit's share of the difference between a row's prediction and its donor's."""

import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from patchimp._core.arrays import even_slices, even_step
from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Feed, Tick
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.gradients.path import PLACES, GradientPath, jittered_places
from patchimp._routes.gradients.sums import ShareSums
from patchimp._routes.runner import Runner

if TYPE_CHECKING:
    from patchimp._models.adapters.keras import KerasAdapter
    from patchimp._models.adapters.torch import TorchAdapter

_MOST_GRADIENT_BYTES = 4 * BATCH_BYTES  # in one batch
_BUILDING_LOCK = threading.Lock()


class GradientShares(NamedTuple):
    """What the gradients give to each unit, and to each cell of it."""

    # (draw, unit, row, output). Over all units they add up to the row's prediction minus the
    # donor's, but for a small gap.
    by_unit: np.ndarray
    # (unit, *window, output). The size of each cell's share once the draws are averaged, as a
    # weighted sum over the rows.
    by_cell: np.ndarray


class Differentiator:
    """Explains a PyTorch or Keras model by its gradients. `trial.try_gradients` makes one.

    Its shares are near those of swaps but not equal, so it is never chosen unasked.
    """

    def __init__(
        self, runner: Runner, output_weights: list[np.ndarray], seed: int, reuse_first_layer: bool
    ) -> None:
        """Prepare to explain a runner's network by its gradients.

        ``output_weights`` has, for each array that the model returns, the (element, output)
        weights that make the scored outputs of it. ``seed`` draws the places between a donor and
        a row at which gradients are taken. ``sums`` adds up elements' shares by unit, and
        ``_gradient_finder`` finds the gradients.
        """
        self._model, self._unit_count = runner.bound, len(runner.units)
        self._adapter = cast(NetworkAdapter, runner.bound.adapter)
        self._output_weights, self._seed = output_weights, seed
        self._reuse_first_layer = reuse_first_layer
        inputs = runner.bound.inputs
        self._sample = inputs.feed(runner.bound.sample)
        self.sums = ShareSums(inputs, [inputs.cells(unit) for unit in runner.units], self._sample)
        # It cannot be pickled, so each process makes its own when it first needs it.
        self._gradient_finder: GradientPath | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled, which leaves out the framework's gradient functions."""
        return self.__dict__ | {"_gradient_finder": None}

    @property
    def route_name(self) -> str:
        """What a result calls its route."""
        return "first_layer" if self._reuse_first_layer else "direct"

    def explain(
        self,
        feed: Feed,
        tick: Tick,
        window: tuple[int, ...] = (),
        row_weights: np.ndarray | None = None,
        places: np.ndarray | None = None,
    ) -> GradientShares:
        """Return each unit's share of row minus donor, by integrated gradients.

        Given a (height, width) ``window`` and the rows' weights, the shares are also summed by
        cell. ``places`` are the (draw, place) fractions of the way from donor to row at which
        gradients are taken; a feed that has only some of a run's draws must be given them.
        """
        gradient_path = self._ready_finder()
        # All rows share a draw's places, so that it does not matter how they are cut into feeds.
        if places is None:
            places = jittered_places(feed.draws, self._seed)
        unit_count, output_count = self._unit_count, self._model.outputs.width
        by_unit = np.empty((feed.draws, unit_count, feed.size, output_count), np.float32)
        by_cell = np.zeros((unit_count, *window, output_count))
        pairs_per_batch = self._batch_pairs(gradient_path)
        draws_per_batch = even_step(feed.draws, pairs_per_batch)
        for rows in even_slices(feed.size, pairs_per_batch // draws_per_batch):
            cell_totals = np.zeros(
                (output_count, rows.stop - rows.start, unit_count, *window), np.float32
            )
            for draws in even_slices(feed.draws, draws_per_batch):
                by_output = self._element_shares(gradient_path, feed, rows, draws, places[draws])
                for output, element_shares in enumerate(by_output):
                    by_unit[draws, :, rows, output] = self.sums.by_unit(element_shares)
                    if window:
                        self.sums.add_by_cell(element_shares, cell_totals[output])
                tick(PLACES * feed.donors[draws, rows].size)
            if window and row_weights is not None:
                weights = row_weights[rows] / feed.draws
                # From (output, row, unit, y, x) to a weighted sum over the rows.
                by_cell += np.einsum("r,oruyx->uyxo", weights, np.abs(cell_totals))
        if not np.isfinite(by_unit).all():
            raise PatchimpError(
                f"Model {self._model.name!r} has no finite gradient between some points. "
                "The likely cause is missing cells in its inputs: fill them as in training, with "
                "Inputs(fill=...), or use estimator='swaps'."
            )
        return GradientShares(by_unit, by_cell)

    def batches(self, row_count: int) -> list[slice]:
        """Return a slice of so many rows for each batch that `gradients_at` should be given."""
        return even_slices(row_count, self._batch_pairs(self._ready_finder(), places=1))

    def gradients_at(self, arguments: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Return one batch's (row, ...) gradients, in lists by output and then by argument."""
        path, row_count = self._ready_finder(), len(arguments[0])
        filled_rows = np.minimum(np.arange(path.padded_batch_size(row_count)), row_count - 1)
        if len(filled_rows) > row_count:
            arguments = [argument[filled_rows] for argument in arguments]
        inputs = self._adapter.conformed(arguments)
        # The mean gradient on the line from a row to itself is the gradient at that row.
        one_place = np.zeros((1, 1), np.float32)
        by_output = []
        for gradients in path(own=inputs, donors=inputs, places=one_place):
            gradients_and_arguments = zip(gradients, arguments, strict=True)
            by_output.append(
                [
                    gradient.reshape(argument.shape)[:row_count]
                    for gradient, argument in gradients_and_arguments
                ]
            )
        return by_output

    def shares(
        self, differences: Sequence[np.ndarray], gradients: Sequence[Sequence[np.ndarray]]
    ) -> np.ndarray:
        """Return the (unit, row, output) sums of each argument's differences times its gradients.

        ``differences`` has each argument's (row, ...) values less a reference. ``gradients`` has,
        for each output, each argument's (row, ...) gradient, or one row that serves for all.
        """
        by_output = []
        for of_output in gradients:
            by_argument = []
            for difference, gradient, axis in zip(
                differences, of_output, self._sample.channel_axes, strict=True
            ):
                shares = np.moveaxis(difference * gradient, axis, 1)
                by_argument.append(shares.reshape(1, *shares.shape[:2], -1))
            by_output.append(self.sums.by_unit(by_argument)[0])
        return np.stack(by_output, axis=2)

    def _ready_finder(self) -> GradientPath:
        """Return the finder of mean gradients, which each process makes when it first needs it."""
        with _BUILDING_LOCK:
            if self._gradient_finder is None:
                self._gradient_finder = self._new_finder()
            return self._gradient_finder

    def _new_finder(self) -> GradientPath:
        """Make the finder of mean gradients for the model's framework, which alone is imported."""
        finder_arguments = self._sample, self._output_weights, self._reuse_first_layer
        if self._adapter.framework == "Torch":
            from patchimp._routes.gradients.torch import TorchPath

            return TorchPath(cast("TorchAdapter", self._adapter), *finder_arguments)
        from patchimp._routes.gradients.keras import KerasPath

        return KerasPath(cast("KerasAdapter", self._adapter), *finder_arguments)

    def _batch_pairs(self, path: GradientPath, places: int = PLACES) -> int:
        """Return how many pairs of a row and a donor make a batch.

        Each pair is run at so many ``places`` on the line between the two.
        """
        model = self._model
        pairs_in_a_call = (model.batch_size or path.batch_rows) // places
        gradient_bytes = model.inputs.row_bytes * model.outputs.width  # of one pair
        return max(min(pairs_in_a_call, _MOST_GRADIENT_BYTES // gradient_bytes), 1)

    def _element_shares(
        self, path: GradientPath, feed: Feed, rows: slice, draws: slice, places: np.ndarray
    ) -> Iterator[list[np.ndarray]]:
        """Yield for each output the (draw, row, channel, cell) shares of each argument.

        A share is (row - donor) times the mean gradient between the two, which ``path`` finds.
        ``places`` are the (draw, place) fractions of the way at which it takes gradients.
        """
        row_count = rows.stop - rows.start
        # A batch is filled up with copies of its last row.
        filled_rows = rows.start + np.minimum(
            np.arange(path.padded_batch_size(row_count)), row_count - 1
        )
        donors = feed.donors[draws, filled_rows].ravel()
        own = [np.asarray(argument).take(filled_rows, axis=0) for argument in feed.arguments]
        donated = [np.asarray(argument).take(donors, axis=0) for argument in feed.arguments]
        conform = self._adapter.conformed
        gradients_by_output = path(conform(own), conform(donated), places.T.astype(np.float32))
        differences = [  # each (draw, row, ...)
            of_rows - of_donors.reshape(-1, *of_rows.shape)
            for of_rows, of_donors in zip(own, donated, strict=True)
        ]
        for gradients in gradients_by_output:
            by_argument = []
            for position, difference in enumerate(differences):
                shares = difference * gradients[position].reshape(difference.shape)
                channel_axis = feed.channel_axes[position] + 1  # as the draws come before the rows
                shares = np.moveaxis(shares, channel_axis, 2)[:, :row_count]
                by_argument.append(shares.reshape(*shares.shape[:3], -1))
            yield by_argument
