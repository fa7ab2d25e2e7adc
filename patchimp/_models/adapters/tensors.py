"""What the adapters of networks share: checking inputs, and fixed batch sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters.base import Adapter


class Declared(NamedTuple):
    """An input as a network declares it. A size of None is free, and so is a shape of None."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


class NetworkAdapter(Adapter):
    """A network takes arrays alone, and may declare them."""

    framework: str  # as the classes of its routes are named, which are imported only when needed
    declared: Sequence[Declared] = ()
    takes_frames = False
    thread_safe = True

    @property
    def fixed_rows(self) -> int | None:
        """The batch size that it was saved with, if it takes no other."""
        return next((own.shape[0] for own in self.declared if own.shape and own.shape[0]), None)

    def declare(self, inputs: Sequence[Declared], usual: Layout) -> None:
        """The first input's shape may tell of the layout, as patches are square."""
        self.declared, self.layout = inputs, usual
        self.own_order = [each.name for each in inputs]  # `declared` follows the named parts
        shape = (inputs[0].shape if inputs else None) or ()
        if len(shape) == 2:
            self.layout = "table"
        elif len(shape) > 3 and shape[-3] == shape[-2] != shape[-1]:
            self.layout = "channels_last"
        elif len(shape) > 3 and shape[-3] != shape[-2] == shape[-1]:
            self.layout = "channels_first"

    def name_inputs(self, names: Sequence[str]) -> None:
        super().name_inputs(names)
        by_name = {each.name: each for each in self.declared}
        if by_name and by_name.keys() != set(names):
            raise PatchimpError(
                f"The network's inputs are called {listing(by_name)}, but the parts of `Inputs` "
                f"are called {listing(names)}. Give the parts the network's names."
            )
        self.declared = [by_name[name] for name in names if by_name]

    def conformed(self, arguments: Sequence[Argument]) -> list[np.ndarray]:
        """The arguments in the dtypes that it declares, if they have its shapes."""
        arrays, inputs = list(map(np.asarray, arguments)), self.declared
        if inputs and len(arrays) != len(inputs):
            wanted = ", ".join(f"{each.name} {each.shape}" for each in inputs)
            raise PatchimpError(
                f"The network takes {len(inputs)} inputs ({wanted}) but was given {len(arrays)}. "
                "List one part for each, in that order, in `Inputs`."
            )
        return list(map(_conform, arrays, inputs)) if inputs else arrays


def _conform(array: np.ndarray, declared: Declared) -> np.ndarray:
    name, shape, dtype = declared
    if shape is not None:
        array = array[:, 0] if len(shape) == 1 and array.shape[1:] == (1,) else array
        sizes = zip(shape[1:], array.shape[1:], strict=False)
        if len(shape) != array.ndim or any(want not in (None, got) for want, got in sizes):
            raise PatchimpError(
                f"The network's input {name!r} takes rows shaped {shape[1:]} but was given "
                f"{array.shape[1:]}. Set the windows, `channels` and `layout` of `Inputs` to match."
            )
    if "float" in dtype:
        return array.astype(np.float32 if dtype == "bfloat16" else dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    if not np.array_equal(cast, array):
        raise PatchimpError(
            f"The network's input {name!r} takes {dtype}, which cannot hold the values given. "
            "Leave that part unscaled, and without missing values."
        )
    return cast


def holds_codes(array: np.ndarray) -> bool:
    """Whether an argument is a raster of class codes, as no other but a table has integers."""
    return array.dtype.kind == "i" and array.ndim > 2


def in_batches(call: Callable[..., Any], arrays: Sequence[np.ndarray], size: int | None) -> Any:
    """Predict with exactly `size` rows a call, filling the last batch with its last row."""
    rows = len(arrays[0])
    if size is None or size == rows:
        return call(*arrays)
    batches = (np.arange(start, start + size) for start in range(0, rows, size))
    outputs = [call(*(a.take(batch, axis=0, mode="clip") for a in arrays)) for batch in batches]
    return map_arrays(lambda *parts: _joined(parts, size)[:rows], *outputs)


def _joined(parts: Sequence[np.ndarray], size: int) -> np.ndarray:
    if size == 1:  # a network that squeezes its output drops the axis of rows too
        parts = [part if np.shape(part)[:1] == (1,) else np.asarray(part)[None] for part in parts]
    if np.shape(parts[0])[:1] != (size,):
        raise PatchimpError(
            f"The network returned an array shaped {np.shape(parts[0])} for {size} rows. "
            "Every output needs one row for each row of the input."
        )
    return np.concatenate(parts)


def batch_bytes_for(weight_bytes: int, least: int = 2 << 20) -> int:
    """Batches that fit the cache, unless large weights, read anew in each call, need more rows."""
    return min(max(weight_bytes // 2, least), 16 << 20)


def map_arrays(function: Callable[..., Any], *outputs: Any) -> Any:
    """Apply a function to the arrays in like-shaped lists or dicts of them."""
    first = outputs[0]
    if isinstance(first, Mapping):
        return {key: map_arrays(function, *(each[key] for each in outputs)) for key in first}
    if isinstance(first, list | tuple):
        mapped = [map_arrays(function, *heads) for heads in zip(*outputs, strict=True)]
        return getattr(first, "_make", list)(mapped)  # a named tuple keeps its names
    return function(*outputs)
