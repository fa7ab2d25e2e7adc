"""Read the `Coding` of an xarray raster from its attributes and its encoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy
from patchimp._rasters.coding import Coding, Scaling, finite_codes

# What netCDF leaves in cells that were never written, by their type. Bytes have no such code.
_UNWRITTEN_CODES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
_CODE_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")
_SMALLEST_SAFE_CODE = 9999  # A smaller one, such as 0 or 255, can come out of a calculation.


def band_codings(array: xr.DataArray, band_count: int, label: str) -> list[Coding]:
    """Return each band's nodata codes, valid range and scaling that are yet to be applied.

    An array that was computed from a raster inherits its codes, which may no longer hold. ``label``
    names the array in messages.
    """
    if array.dtype == bool:
        return [Coding()] * band_count
    codings = _stated_codings(array, band_count, label)
    if _is_as_read(array):
        missed_codes = _codes_missed_by_xarray(array)
        return [coding.with_codes(missed_codes) for coding in codings]

    is_scaled = any(not coding.scaling.is_identity for coding in codings)
    if is_scaled and (array.dtype.kind == "f" or _came_from_gdal(array)):
        raise PatchimpError(
            f"{label} was computed from a raster whose scale or offset it still carries, and they "
            "may no longer fit. Open that raster with mask_and_scale=True; or, if these are the "
            "final values, pass it with .drop_attrs(deep=False)."
        )
    codes_of_all_bands = set().union(*(coding.declared_codes for coding in codings))
    is_doubtful = not all(_is_untouched(code, array) for code in codes_of_all_bands)
    return [replace(coding, has_inherited_codes=is_doubtful) for coding in codings]


def per_band(array: xr.DataArray, attribute: str, band_count: int) -> list[Any] | None:
    """Pick the array's bands from an attribute in which rioxarray lists all bands of its file.

    Return None if the attribute is no such list.
    """
    entries: Any = array.attrs.get(attribute)
    if np.ndim(entries) != 1:
        return None
    if _has_band_numbers(array):
        band_numbers = np.atleast_1d(array["band"])
        are_listed = band_numbers.min() >= 1 and band_numbers.max() <= len(entries)
        if are_listed and len(band_numbers) == band_count:
            return [entries[number - 1] for number in band_numbers]
    return list(entries) if len(entries) == band_count else None


def _stated_codings(array: xr.DataArray, band_count: int, label: str) -> list[Coding]:
    """Return each band's nodata codes and scaling as the attributes state them.

    They may no longer hold. ``label`` names the array in messages.
    """

    def of_each_band(attribute: str, default: ArrayLike) -> list[Any]:
        """Return an attribute's entry for each band: its own, a shared one or the default."""
        if entries := per_band(array, attribute, band_count):
            return entries
        distinct = np.unique(array.attrs.get(attribute, []))
        if len(distinct) > 1:
            raise PatchimpError(
                f"{label} lists {attribute} for bands that it no longer numbers. Select bands "
                "without drop=True, or open the file with mask_and_scale=True."
            )
        return [distinct[0] if len(distinct) else default] * band_count

    shared_codes = []
    for attribute in _CODE_ATTRIBUTES:
        shared_codes += _as_numbers(array.attrs.get(attribute, []))
    band_codes = of_each_band("nodatavals", shared_codes)
    scales = of_each_band("scales", array.attrs.get("scale_factor", 1))
    offsets = of_each_band("offsets", array.attrs.get("add_offset", 0))
    valid_range, applied_scaling = _valid_range(array), _applied_scaling(array)
    return [
        Coding(finite_codes(np.ravel(codes)), _scaling(scale, offset), valid_range, applied_scaling)
        for codes, scale, offset in zip(band_codes, scales, offsets, strict=True)
    ]


def _scaling(scale: ArrayLike, offset: ArrayLike) -> Scaling:
    """Make a `Scaling` of two attributes, each a number or an array of one number."""
    return Scaling(np.asarray(scale, float).item(), np.asarray(offset, float).item())


def _applied_scaling(array: xr.DataArray) -> Scaling:
    """Return the scaling that xarray has applied, which it moves into the encoding."""
    return _scaling(array.encoding.get("scale_factor", 1), array.encoding.get("add_offset", 0))


def _as_numbers(attribute: ArrayLike) -> list[float]:
    """Return an attribute's numbers, which some writers give as text."""
    numbers = np.ravel(attribute)
    if numbers.dtype.kind not in "iuf":
        numbers = pd.to_numeric(numbers.astype(object), errors="coerce")
    return list(numbers[~np.isnan(numbers)])


def _codes_missed_by_xarray(array: xr.DataArray) -> list[float]:
    """Return the nodata codes that xarray left unmasked, as their type is not the cells'."""
    codes = np.ravel(array.encoding.get("missing_value", []))
    file_dtype = array.encoding.get("dtype", "")
    if file_dtype not in ("f4", "f8") or codes.dtype.kind in "iu" or codes.dtype == file_dtype:
        return []
    return _as_numbers(codes)


def _is_as_read(array: xr.DataArray) -> bool:
    """Tell a file's own cells from computed ones, which keep attributes but lose the encoding."""
    encoding = array.encoding
    if "dtype" in encoding:
        return True
    if "rasterio_dtype" in encoding:  # which `copy(data=...)` keeps too
        return bool(array.dtype == encoding["rasterio_dtype"])
    return "source" in encoding or ("grid_mapping" in encoding and not _came_from_gdal(array))


def _has_band_numbers(array: xr.DataArray) -> bool:
    return "band" in array.coords and array["band"].dtype.kind in "iu"


def _came_from_gdal(array: xr.DataArray) -> bool:
    """Tell whether the array bears the marks of rioxarray: numbered bands or GDAL's tag."""
    return _has_band_numbers(array) or "AREA_OR_POINT" in array.attrs


def _is_untouched(code: float, array: xr.DataArray) -> bool:
    """Tell whether a computed array still holds a large negative nodata code, unblended.

    That is so if it has negative cells, and all of them equal the code.
    """
    if code > -_SMALLEST_SAFE_CODE or is_lazy(array.data):
        return False
    negative = array.values[array.values < 0]
    return bool(negative.size and np.allclose(negative, code, rtol=1e-6))


def _valid_range(array: xr.DataArray) -> tuple[float, float]:
    """Return the limits that netCDF's conventions set, which GDAL applies and xarray does not."""
    if "source" not in array.encoding or "rasterio_dtype" in array.encoding:
        return -np.inf, np.inf
    file_dtype = np.dtype(array.encoding.get("dtype", array.dtype))
    is_whole = file_dtype.kind in "iu"
    scale, offset = _applied_scaling(array)

    def unpacked(least: float, most: float) -> Sequence[float]:
        """Turn limits on the file's numbers into limits on xarray's scaled values."""
        slack = 0.5 if is_whole else 0  # as unpacking rounds
        return sorted([scale * (least - slack) + offset, scale * (most + slack) + offset])

    ranges: list[Sequence[float]] = [(-np.inf, np.inf)]
    # netCDF leaves this code, near one end of the type, in cells that were never written.
    unwritten_code = _UNWRITTEN_CODES.get(file_dtype.str[1:])
    has_other_fill = {"_FillValue", "_Unsigned"} & {*array.attrs, *array.encoding}
    if unwritten_code and not has_other_fill:
        limit = unwritten_code - np.sign(unwritten_code) if is_whole else unwritten_code / 2
        ranges.append(unpacked(limit, np.inf) if limit < 0 else unpacked(-np.inf, limit))
    for attribute in ("valid_range", "valid_min", "valid_max"):
        stated = np.ravel(array.attrs.get(attribute, []))
        limits = _stated_limits(attribute, stated)
        if limits is not None:
            # They should be packed as the cells are, but some centres give them as values.
            are_values = is_whole and stated.dtype.kind == "f"
            ranges.append(limits if are_values else unpacked(*limits))
    return max(least for least, _ in ranges), min(most for _, most in ranges)


def _stated_limits(attribute: str, stated: np.ndarray) -> tuple[float, float] | None:
    """Return the least and greatest number that an attribute allows, or None if it is unusable."""
    if stated.dtype.kind not in "iuf":
        return None
    limits = stated.astype(float).tolist()
    if attribute == "valid_min":
        limits = [*limits, np.inf]
    elif attribute == "valid_max":
        limits = [-np.inf, *limits]
    if len(limits) == 2 and limits[0] < limits[1]:
        return limits[0], limits[1]
    return None
