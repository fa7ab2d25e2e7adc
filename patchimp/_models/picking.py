"""Pick what is to be scored from all that a model returns: ``Model(output=...)``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._models.adapters.tensors import map_arrays

Output: TypeAlias = int | str | Sequence[int | str] | Callable[[Any], Any]


def checked_output(output: Any) -> Output:
    """A function, one position or name, or a tuple of them."""
    if callable(output):
        return output
    is_list = isinstance(output, list | tuple | range | np.ndarray | pd.Index)
    listed = list(output) if is_list else [output]
    are_valid = all(isinstance(own, Integral | str) and not isinstance(own, bool) for own in listed)
    if not listed or not are_valid or len(set(listed)) < len(listed):
        raise PatchimpError(
            "`output` must be a position, a head's name, a list of different ones, 'centre' or a "
            f"function of the model's output, not {output!r:.80}."
        )
    plain = tuple(str(own) if isinstance(own, str) else int(own) for own in listed)
    return plain if is_list else plain[0]


def is_list_of_heads(raw: Any, rows: int) -> bool:
    """Rather than a list of rows."""
    heads = raw if isinstance(raw, list | tuple) else []
    return bool(heads) and all(tuple(getattr(head, "shape", ()))[:1] == (rows,) for head in heads)


def as_array(head: Any) -> np.ndarray:
    return np.asarray(head.detach().cpu() if hasattr(head, "detach") else head)


@dataclass(frozen=True)
class Picker:
    model: str
    output: Output
    labels: Sequence[Any] | None  # of the model's probability columns
    channels_last: bool

    def __call__(self, raw: Any, rows: int) -> Any:
        """One array or the model's heads; for a list of outputs, a mapping in that order."""
        if isinstance(raw, list | tuple) and not is_list_of_heads(raw, rows):
            raw = np.asarray(raw)
        if len(self.labels or ()) == 2 and getattr(raw, "shape", None) == (rows, 1):
            raw = np.hstack([1 - raw, raw])  # a shortcut gives only the second class
        if callable(self.output):
            return self._applied(self.output, raw)
        if hasattr(raw, "_asdict"):
            raw = raw._asdict()
        is_named = isinstance(raw, Mapping | pd.DataFrame) and self.output in list(raw)
        if self.output in ("centre", "center") and not is_named:
            return map_arrays(self._centre, raw)
        heads = self._heads(raw, rows)
        if isinstance(self.output, tuple):
            return {name: heads[name] for name in (self._name(own, heads) for own in self.output)}
        return heads[self._name(self.output, heads)]

    def picks_one_of_two_classes(self) -> bool:
        if self.labels is None or len(self.labels) != 2 or not isinstance(self.output, int | str):
            return False
        return self._name(self.output, dict.fromkeys(map(str, self.labels))) is not None

    def _applied(self, function: Callable[[Any], Any], raw: Any) -> Any:
        try:
            return function(raw)
        except Exception as error:
            shapes = map_arrays(lambda own: getattr(own, "shape", type(own).__name__), raw)
            raise PatchimpError(
                f"The `output` function of model {self.model!r} failed with "
                f"{type(error).__name__}: {error}\nIt gets all that the model returns for a "
                f"batch, a network's tensors as NumPy arrays: here {shapes}."
            ) from error

    def _heads(self, raw: Any, rows: int) -> dict[str, Any]:
        """What can be picked, by name: several heads, or else the columns of the only one."""
        if isinstance(raw, Mapping | pd.DataFrame):
            heads = {str(name): head for name, head in raw.items()}
        elif isinstance(raw, list | tuple):
            heads = {f"output {number}": head for number, head in enumerate(raw)}
        else:
            return self._columns(as_array(raw), rows)
        wanted = self.output if isinstance(self.output, tuple) else (self.output,)
        if len(heads) > 1 or any(isinstance(own, str) for own in wanted):
            return heads
        return self._heads(next(iter(heads.values())), rows)

    def _columns(self, values: np.ndarray, rows: int) -> dict[str, Any]:
        if rows == 1 and values.ndim < 2:  # squeeze() takes the rows' axis too
            values = values.reshape(1, -1)
        if values.shape[:1] != (rows,) or sum(size > 1 for size in values.shape[1:]) > 1:
            raise PatchimpError(
                f"Model {self.model!r} returned shape {values.shape} for {rows} rows, so it is "
                f"unclear what output={self.output!r} picks. Pass 'centre' for a map, or a "
                "function such as `lambda y: y[:, 0, 1]`."
            )
        columns = values.reshape(rows, -1).T
        numbered = [f"output {number}" for number in range(len(columns))]
        names = self.labels if self.labels and len(self.labels) == len(columns) else numbered
        return dict(zip(map(str, names), columns, strict=True))

    def _name(self, wanted: Any, heads: Mapping[str, Any]) -> str:
        names = list(heads)
        if isinstance(wanted, int) and -len(names) <= wanted < len(names):
            return names[wanted]
        if wanted in names:
            return wanted
        if isinstance(wanted, str) and names[0] != "output 0":
            raise unknown(f"output of model {self.model!r}:", wanted, names)
        raise PatchimpError(
            f"Model {self.model!r} has no output {listing([wanted])}. It returns {len(names)}, so "
            f"give a position from 0 to {len(names) - 1}."
        )

    def _centre(self, head: Any) -> np.ndarray:
        maps = as_array(head)
        if maps.ndim not in (3, 4):
            raise PatchimpError(
                f"output='centre' needs a map for each row, but model {self.model!r} returned "
                f"shape {maps.shape}. Leave `output` out, or pick the cell with a function."
            )
        if maps.ndim == 4:
            first, middle, last = maps.shape[1:]
            is_clear = (first == middle) != (middle == last)  # as maps are usually square
            if first == middle if is_clear else self.channels_last:
                maps = np.moveaxis(maps, -1, 1)
        return maps[..., maps.shape[-2] // 2, maps.shape[-1] // 2]
