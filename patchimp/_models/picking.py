"""Pick what is to be scored from all that a model returns: ``Model(output=...)``.

A *head* is one of several arrays that a model returns together, in a list or by name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.reticulate import is_called_from_r
from patchimp._models.adapters.base import Label, RawOutput
from patchimp._models.adapters.tensors import map_arrays

Output: TypeAlias = int | str | Sequence[int | str] | Callable[[RawOutput], RawOutput]


def checked_output(output: object) -> Output:
    """Return the user's ``output`` as a function, one position or name, or a tuple of those."""
    if callable(output):
        return output
    if isinstance(output, list | tuple | range | np.ndarray | pd.Index):
        choices = tuple(_position_or_name(choice, output) for choice in output)
        if not choices or len(set(choices)) < len(choices):
            raise _invalid_output(output)
        return choices
    return _position_or_name(choice=output, whole_output=output)


def _position_or_name(choice: object, whole_output: object) -> int | str:
    """Return one entry of the user's ``output`` as Python's own int or str."""
    if isinstance(choice, str):
        return str(choice)
    if is_called_from_r():
        raise PatchimpError(
            "From R, `output` cannot be a position, as R counts from 1 and Python from 0. Pick "
            "the column in your own function, as in predict(model, x)[, 2]."
        )
    if isinstance(choice, Integral) and not isinstance(choice, bool):
        return int(choice)
    raise _invalid_output(whole_output)


def _invalid_output(output: object) -> PatchimpError:
    return PatchimpError(
        "`output` must be a position, a head's name, a list of different ones, 'centre' or a "
        f"function of the model's output, not {output!r:.80}."
    )


def is_list_of_heads(raw: RawOutput, row_count: int) -> bool:
    """Tell whether a model returned a list of arrays, each of all rows, and not a list of rows."""
    if not isinstance(raw, list | tuple) or not raw:
        return False
    return all(tuple(getattr(head, "shape", ()))[:1] == (row_count,) for head in raw)


def as_array(head: RawOutput) -> np.ndarray:
    """Convert one array that a model returned to NumPy, even a tensor on PyTorch's device."""
    return np.asarray(head.detach().cpu() if hasattr(head, "detach") else head)


def as_row_matrix(array: np.ndarray, row_count: int) -> np.ndarray | None:
    """Reshape a returned array to (row, column); None unless each row has a value or a vector."""
    if row_count == 1 and array.ndim < 2:  # a model's squeeze() takes the rows' axis too
        return array.reshape(1, -1)
    long_axis_count = sum(size > 1 for size in array.shape[1:])
    if array.shape[:1] != (row_count,) or long_axis_count > 1:
        return None
    return array.reshape(row_count, -1)


@dataclass(frozen=True)
class Picker:
    """Applies a model's ``output`` to what it returns."""

    model_name: str  # for messages
    output: Output
    class_names: Sequence[Label] | None  # of the model's probability columns
    channels_last: bool  # whether it takes its patches so, and probably returns its maps so

    def __call__(self, raw: RawOutput, row_count: int) -> RawOutput:
        """Pick what the user's ``output`` names from what the model returned for so many rows.

        A list of choices gives a dict in its order. A head is one of several arrays that are
        returned together.
        """
        if isinstance(raw, list | tuple) and not is_list_of_heads(raw, row_count):
            raw = np.asarray(raw)
        if self._has_two_classes and getattr(raw, "shape", None) == (row_count, 1):
            raw = np.hstack([1 - raw, raw])  # a shortcut gives only the second class
        if callable(self.output):
            return self._apply_user_function(self.output, raw)

        if hasattr(raw, "_asdict"):  # a named tuple
            raw = raw._asdict()
        output_names_a_head = isinstance(raw, Mapping | pd.DataFrame) and self.output in list(raw)
        if self.output in ("centre", "center") and not output_names_a_head:
            return map_arrays(self._centre_cells, raw)

        candidates = self._candidates(raw, row_count)
        if isinstance(self.output, int | str):
            return candidates[self._resolve(self.output, list(candidates))]
        names = [self._resolve(choice, list(candidates)) for choice in self.output]
        return {name: candidates[name] for name in names}

    def picks_one_of_two_classes(self) -> bool:
        """Tell whether ``output`` picks one class of a two-class model; refuse one it lacks."""
        if not self._has_two_classes or not isinstance(self.output, int | str):
            return False
        self._resolve(self.output, [str(label) for label in self.class_names or ()])
        return True

    @property
    def _has_two_classes(self) -> bool:
        return self.class_names is not None and len(self.class_names) == 2

    def _apply_user_function(
        self, function: Callable[[RawOutput], RawOutput], raw: RawOutput
    ) -> RawOutput:
        """Call the user's ``output`` function, and if it fails say what it was given."""
        try:
            return function(raw)
        except Exception as error:
            shapes = map_arrays(lambda head: getattr(head, "shape", type(head).__name__), raw)
            raise PatchimpError(
                f"The `output` function of model {self.model_name!r} failed with "
                f"{type(error).__name__}: {error}\nIt gets all that the model returns for a "
                f"batch, a network's tensors as NumPy arrays: here {shapes}."
            ) from error

    def _candidates(self, raw: RawOutput, row_count: int) -> dict[str, RawOutput]:
        """Return what can be picked, by name: the returned arrays, or the only one's columns."""
        if isinstance(raw, Mapping | pd.DataFrame):
            heads = {str(name): head for name, head in raw.items()}
        elif isinstance(raw, list | tuple):
            heads = dict(zip(_numbered_names(len(raw)), raw, strict=True))
        else:
            return self._columns(as_array(raw), row_count)
        choices = self.output if isinstance(self.output, tuple) else (self.output,)
        picks_by_name = any(isinstance(choice, str) for choice in choices)
        if len(heads) > 1 or picks_by_name:
            return heads
        (only_head,) = heads.values()
        return self._candidates(only_head, row_count)

    def _columns(self, array: np.ndarray, row_count: int) -> dict[str, np.ndarray]:
        """Return a returned array's columns by name: the model's classes, or their numbers."""
        matrix = as_row_matrix(array, row_count)
        if matrix is None:
            raise PatchimpError(
                f"Model {self.model_name!r} returned shape {array.shape} for {row_count} rows, "
                f"so it is unclear what output={self.output!r} picks. Pass 'centre' for a map, or "
                "a function such as `lambda y: y[:, 0, 1]`."
            )
        if self.class_names and len(self.class_names) == matrix.shape[1]:
            names = [str(label) for label in self.class_names]
        else:
            names = _numbered_names(matrix.shape[1])
        return dict(zip(names, matrix.T, strict=True))

    def _resolve(self, choice: int | str, names: Sequence[str]) -> str:
        """Return the one of the candidates' ``names`` that a position or a name picks."""
        if isinstance(choice, int):
            if -len(names) <= choice < len(names):
                return names[choice]
        elif choice in names:
            return choice
        elif names != _numbered_names(len(names)):
            raise unknown(f"output of model {self.model_name!r}:", choice, names)
        raise PatchimpError(
            f"Model {self.model_name!r} has no output {listing([choice])}. It returns "
            f"{len(names)}, so give a position from 0 to {len(names) - 1}."
        )

    def _centre_cells(self, returned: RawOutput) -> np.ndarray:
        """Return the centre of each row's predicted map, shaped (row,) or (row, channel)."""
        maps = as_array(returned)
        if maps.ndim not in (3, 4):
            raise PatchimpError(
                f"output='centre' needs a map for each row, but model {self.model_name!r} returned "
                f"shape {maps.shape}. Leave `output` out, or pick the cell with a function."
            )
        if maps.ndim == 4 and self._has_channels_last(maps.shape):
            maps = np.moveaxis(maps, -1, 1)
        height, width = maps.shape[-2:]
        return maps[..., height // 2, width // 2]

    def _has_channels_last(self, shape: tuple[int, ...]) -> bool:
        """Tell the layout of 4-D maps from which two axes are square, or else from the inputs'."""
        _, first_size, middle_size, last_size = shape
        if first_size == middle_size and middle_size != last_size:
            return True
        if first_size != middle_size and middle_size == last_size:
            return False
        return self.channels_last


def _numbered_names(count: int) -> list[str]:
    return [f"output {number}" for number in range(count)]
