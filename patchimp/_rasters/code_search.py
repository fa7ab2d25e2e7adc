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
        """Start a search for stray nodata codes in these layers."""
        self.codes_and_extremes: dict[str, set[float]] = {layer: set() for layer in layers}
        # The least and greatest value met that is no code. Between them nothing can be stray.
        self._ranges_without_codes = dict.fromkeys(self.codes_and_extremes, (np.inf, -np.inf))

    def note(self, layer: str, coding: Coding, numbers: np.ndarray, values: np.ndarray) -> bool:
        """Look at some cells of a layer, and tell whether they hold a usual nodata code anew.

        ``numbers`` are the cells as read, and ``values`` are those after ``coding`` has scaled and
        masked them. The codes are kept, with the extremes of the other numbers.
        """
        if layer not in self.codes_and_extremes:
            return False
        least, most = self._ranges_without_codes[layer]  # of the values met before
        lowest, highest = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
        if np.isnan(lowest) or (least <= lowest and highest <= most):
            return False

        extremes_in_file = coding.values_as_in_file(np.array([lowest, highest]))
        if not is_usual_code(extremes_in_file).any():
            self._widen_range(layer, lowest, highest)
            self.codes_and_extremes[layer].update(extremes_in_file.tolist())
            return False

        distinct = pd.unique(numbers[~np.isnan(values)].astype(float))
        distinct_in_file = coding.as_in_file(distinct)
        is_code = is_usual_code(distinct_in_file)
        new_codes = set(distinct_in_file[is_code].tolist()) - self.codes_and_extremes[layer]
        self.codes_and_extremes[layer].update(new_codes)
        if not is_code.all():
            non_code_values = coding.scaling.apply(distinct[~is_code]).astype(np.float32)
            self._widen_range(layer, non_code_values.min(), non_code_values.max())
            non_codes_in_file = distinct_in_file[~is_code]
            self.codes_and_extremes[layer].update(
                [float(non_codes_in_file.min()), float(non_codes_in_file.max())]
            )
        return bool(new_codes)

    def _widen_range(self, layer: str, lowest: float, highest: float) -> None:
        """Extend the range of a layer's values that are no nodata code, to take these in."""
        least, most = self._ranges_without_codes[layer]
        self._ranges_without_codes[layer] = min(least, lowest), max(most, highest)
