"""What reading shows about layers that their files do not say: stray nodata codes, and classes.

A store and a map both come here, so that they take the same cells as missing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from patchimp._core.errors import warn
from patchimp._core.nodata import codes_text, is_usual_code, stray_codes
from patchimp._extraction.classes import distinct_values
from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.coding import Coding
from patchimp._rasters.stack import Stack

_LARGEST_WHOLE_CODE = 2**32


@dataclass(frozen=True)
class Findings:
    """What some readings have shown of each layer. Those of many tasks are summed with `add`."""

    codes_and_extremes: dict[str, set[float]] = field(default_factory=lambda: defaultdict(set))
    """The usual nodata codes of each searched layer, and the extremes of its other numbers."""
    class_values: dict[str, set[float]] = field(default_factory=lambda: defaultdict(set))
    """The distinct values of each categorical layer."""

    @classmethod
    def of(
        cls, search: CodeSearch, layers: list[str], cells: np.ndarray, categorical: Collection[str]
    ) -> "Findings":
        """Note what one read of a raster shows: possible nodata codes, and categorical values.

        ``cells`` is (band, ...) with a band for each layer. ``search`` has gathered, by layer, the
        usual nodata codes that were met and the extremes of the other numbers.
        """
        findings = cls()
        findings.codes_and_extremes.update(search.codes_and_extremes)
        for layer, band in zip(layers, cells, strict=True):
            if layer in categorical:
                findings.class_values[layer] = distinct_values(band)
        return findings

    def add(self, other: "Findings") -> None:
        """Take in what another read has shown of each layer."""
        for layer, numbers in other.codes_and_extremes.items():
            self.codes_and_extremes[layer] |= numbers
        for layer, values in other.class_values.items():
            self.class_values[layer] |= values

    def stray_codes(self, stack: Stack, trusted: Mapping[str, ArrayLike]) -> dict[str, list[float]]:
        """Return the stray codes of each searched layer that has any.

        ``trusted`` has values that are known to be true, such as a layer's listed classes.
        """
        strays = {}
        for raster in stack.rasters:
            for layer, coding in zip(raster.layers, raster.codings, strict=True):
                if self.codes_and_extremes.get(layer):
                    strays[layer] = _strays(
                        self.codes_and_extremes[layer], trusted.get(layer, []), coding
                    )
        return {layer: codes for layer, codes in strays.items() if codes}


def warn_of_stray_codes(strays: Mapping[str, list[float]], place: str) -> None:
    """Say which codes have been masked. ``place`` says where they were met."""
    if strays:
        first_layer = next(iter(strays))
        warn(
            f"A usual nodata code lies far from all other values in {codes_text(strays)}, {place}. "
            "Its cells are taken as missing. Give the code in `nodata` when you extract, to "
            f"confirm that, or nodata={{{first_layer!r}: []}} if it is a true value."
        )


def _strays(numbers: set[float], trusted_values: ArrayLike, coding: Coding) -> list[float]:
    """Return the codes among one layer's numbers that are far from the others, and not trusted.

    ``numbers`` are as the file holds them. ``trusted_values`` are known to be true, and are scaled
    as ``coding`` says.
    """
    values = np.asarray(trusted_values, np.float32).ravel()
    trusted_numbers = coding.values_as_in_file(values[~np.isnan(values)])
    is_code = is_usual_code(trusted_numbers)
    trusted_codes, trusted_non_codes = (
        trusted_numbers[is_code].astype(np.float32),
        trusted_numbers[~is_code],
    )
    extremes = [trusted_non_codes.min(), trusted_non_codes.max()] if trusted_non_codes.size else []
    far_codes = stray_codes([*numbers, *extremes])
    strays = [code for code in far_codes if np.float32(code) not in trusted_codes]
    return list(dict.fromkeys(_as_written(code) for code in strays))


def _as_written(code: float) -> float:
    """Drop the digits that float32 has added to a code such as -999.9. A whole one stays exact."""
    if code.is_integer() and abs(code) <= _LARGEST_WHOLE_CODE:
        return code
    return float(str(np.float32(code)))
