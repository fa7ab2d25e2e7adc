"""Collect, as cells are read, what is needed to tell whether a layer holds a stray nodata code."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from patchimp._core.nodata import is_usual_code
from patchimp._rasters.coding import Coding


class CodeSearch:
    """Keeps each searched layer's usual nodata codes, and the extremes of its other numbers.

    A code is kept as the very number that the cells hold, not as its float32 value, so that
    masking it masks those cells.
    """

    def __init__(self, layers: Iterable[str]) -> None:
        self.numbers: dict[str, set[float]] = {layer: set() for layer in layers}
        # The least and greatest value met that is no code. Between them nothing can be stray.
        self._plain_ranges = dict.fromkeys(self.numbers, (np.inf, -np.inf))

    def note(self, layer: str, coding: Coding, numbers: np.ndarray, values: np.ndarray) -> bool:
        """Take in the numbers and values of some cells, and tell whether they hold a new code."""
        if layer not in self.numbers:
            return False
        least, most = self._plain_ranges[layer]
        lowest, highest = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
        if np.isnan(lowest) or (least <= lowest and highest <= most):
            return False

        extremes_in_file = coding.values_as_in_file(np.array([lowest, highest]))
        if not is_usual_code(extremes_in_file).any():
            self._widen_range(layer, lowest, highest)
            self.numbers[layer].update(extremes_in_file.tolist())
            return False

        distinct = pd.unique(numbers[~np.isnan(values)].astype(float))
        in_file = coding.as_in_file(distinct)
        is_code = is_usual_code(in_file)
        new_codes = set(in_file[is_code].tolist()) - self.numbers[layer]
        self.numbers[layer].update(new_codes)
        if not is_code.all():
            plain_values = coding.scaling.apply(distinct[~is_code]).astype(np.float32)
            self._widen_range(layer, plain_values.min(), plain_values.max())
            plain_in_file = in_file[~is_code]
            self.numbers[layer].update([float(plain_in_file.min()), float(plain_in_file.max())])
        return bool(new_codes)

    def _widen_range(self, layer: str, lowest: float, highest: float) -> None:
        least, most = self._plain_ranges[layer]
        self._plain_ranges[layer] = min(least, lowest), max(most, highest)
