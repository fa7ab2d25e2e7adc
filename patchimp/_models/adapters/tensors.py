"""What the adapters of networks share: checking inputs, and fixed batch sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters.base import Adapter, RawOutput

_CACHE_BYTES = 2 << 20  # a batch of this size stays in a core's cache


class DeclaredInput(NamedTuple):
    """An input as a network declares it. A size of None is free, and so is a shape of None."""

    name: str
    shape: tuple[int | None, ...] | None  # the rows first
    dtype: str


class NetworkAdapter(Adapter):
    """A network takes arrays alone, and may declare them."""

    framework: str  # "Torch", "Keras" or "Onnx"
    declared_inputs: Sequence[DeclaredInput] = ()  # in the order of the parts of `Inputs`
    names_in_network_order: Sequence[str] = ()  # of the declared inputs
    takes_frames = False
    thread_safe = True

    @property
    def fixed_batch_size(self) -> int | None:
        """The batch size that it was saved with, if it takes no other."""
        for declared in self.declared_inputs:
            if declared.shape and declared.shape[0]:
                return declared.shape[0]
        return None

    def declare(self, inputs: Sequence[DeclaredInput], usual_layout: Layout) -> None:
        """Note the network's inputs, and the layout that the first one shows, or else the usual."""
        self.declared_inputs = inputs
        self.names_in_network_order = [declared.name for declared in inputs]
        first_shape = inputs[0].shape if inputs else None
        self.layout = _layout_shown_by(first_shape or ()) or usual_layout

    def name_inputs(self, names: Sequence[str]) -> None:
        """Put the declared inputs in the order of the parts' ``names``; refuse other names."""
        super().name_inputs(names)
        if not self.declared_inputs:
            return
        by_name = {declared.name: declared for declared in self.declared_inputs}
        if by_name.keys() != set(names):
            raise PatchimpError(
                f"The network's inputs are called {listing(by_name)}, but the parts of `Inputs` "
                f"are called {listing(names)}. Give the parts the network's names."
            )
        self.declared_inputs = [by_name[name] for name in names]

    def conformed(self, arguments: Sequence[Argument]) -> list[np.ndarray]:
        """Return the arguments in the dtypes that the network declares; refuse other shapes."""
        arrays = [np.asarray(argument) for argument in arguments]
        if not self.declared_inputs:
            return arrays
        if len(arrays) != len(self.declared_inputs):
            wanted = ", ".join(
                f"{declared.name} {declared.shape}" for declared in self.declared_inputs
            )
            raise PatchimpError(
                f"The network takes {len(self.declared_inputs)} inputs ({wanted}) but was given "
                f"{len(arrays)}. List one part for each, in that order, in `Inputs`."
            )
        return [
            _in_declared_dtype(_in_declared_shape(array, declared), declared)
            for array, declared in zip(arrays, self.declared_inputs, strict=True)
        ]


def _layout_shown_by(shape: tuple[int | None, ...]) -> Layout | None:
    """Return the layout that an input's shape shows, as patches are square; None if unclear."""
    if len(shape) == 2:
        return "table"
    if len(shape) < 4:
        return None
    first, middle, last = shape[-3:]
    if first == middle and middle != last:
        return "channels_last"
    if first != middle and middle == last:
        return "channels_first"
    return None


def _in_declared_shape(array: np.ndarray, declared: DeclaredInput) -> np.ndarray:
    """Return the array if its rows fit the input; a column loses its last axis if it must."""
    if declared.shape is None:
        return array
    if len(declared.shape) == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    wanted_and_given_sizes = zip(declared.shape[1:], array.shape[1:], strict=False)
    sizes_fit = all(wanted is None or wanted == size for wanted, size in wanted_and_given_sizes)
    if len(declared.shape) != array.ndim or not sizes_fit:
        raise PatchimpError(
            f"The network's input {declared.name!r} takes rows shaped {declared.shape[1:]} but "
            f"was given {array.shape[1:]}. Set the windows, `channels` and `layout` of `Inputs` "
            "to match."
        )
    return array


def _in_declared_dtype(array: np.ndarray, declared: DeclaredInput) -> np.ndarray:
    """Cast the array for the input, unless that would change whole numbers or lose fractions."""
    if declared.dtype == "bfloat16":  # which NumPy lacks
        return array.astype(np.float32, copy=False)
    if "float" in declared.dtype:
        return array.astype(declared.dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = array.astype(declared.dtype, copy=False)
    if not np.array_equal(cast, array):
        raise PatchimpError(
            f"The network's input {declared.name!r} takes {declared.dtype}, which cannot hold the "
            "values given. Leave that part unscaled, and without missing values."
        )
    return cast


def holds_codes(array: np.ndarray) -> bool:
    """Tell whether an argument is a raster of class codes: integers that are not a table."""
    return array.dtype.kind == "i" and array.ndim > 2


def in_batches(
    predict: Callable[..., RawOutput], arrays: Sequence[np.ndarray], size: int | None
) -> RawOutput:
    """Predict exactly ``size`` rows a call, or all at once if that is None.

    The last batch is filled up with copies of the last row, whose predictions are dropped.
    """
    row_count = len(arrays[0])
    if size is None or size == row_count:
        return predict(*arrays)
    batch_outputs = []
    for start in range(0, row_count, size):
        rows = np.arange(start, start + size)
        batch = [array.take(rows, axis=0, mode="clip") for array in arrays]
        batch_outputs.append(predict(*batch))

    def join_batches(*array_of_each_batch: np.ndarray) -> np.ndarray:
        """Join one returned array across the batches, less the rows that filled the last."""
        return _concatenate_batches(array_of_each_batch, size)[:row_count]

    return map_arrays(join_batches, *batch_outputs)


def _concatenate_batches(batches: Sequence[np.ndarray], batch_size: int) -> np.ndarray:
    """Join the arrays that a network returned for batches of ``batch_size`` rows each."""
    if batch_size == 1:  # a network that squeezes its output drops the axis of rows too
        batches = [
            batch if np.shape(batch)[:1] == (1,) else np.expand_dims(batch, 0) for batch in batches
        ]
    if np.shape(batches[0])[:1] != (batch_size,):
        raise PatchimpError(
            f"The network returned an array shaped {np.shape(batches[0])} for {batch_size} rows. "
            "Every output needs one row for each row of the input."
        )
    return np.concatenate(batches)


def batch_bytes_for(weight_bytes: int, least: int = _CACHE_BYTES) -> int:
    """Return a batch's bytes: half the network's weights, from ``least`` to `BATCH_BYTES`.

    Batches fit the cache, unless large weights, which each call reads anew, need more rows.
    """
    return min(max(weight_bytes // 2, least), BATCH_BYTES)


def map_arrays(function: Callable[..., object], *outputs: RawOutput) -> RawOutput:
    """Apply a function to the arrays in nested lists or dicts, and keep the nesting.

    Given several outputs that are nested alike, the function gets one array from each.
    """
    first = outputs[0]
    if isinstance(first, Mapping):
        return {key: map_arrays(function, *[output[key] for output in outputs]) for key in first}
    if isinstance(first, list | tuple):
        mapped = [map_arrays(function, *members) for members in zip(*outputs, strict=True)]
        if hasattr(first, "_make"):  # a named tuple keeps its names
            return first._make(mapped)
        return mapped
    return function(*outputs)
