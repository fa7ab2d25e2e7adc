"""How the numbers that an xarray raster holds stand for values: nodata, valid range and scale."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy
from patchimp._rasters.coding import Coding

# What netCDF leaves in cells that were never written. Bytes have no such code.
_UNWRITTEN = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
_BOUNDS = ("valid_range", "valid_min", "valid_max")
_SMALLEST_SAFE_CODE = 9999  # A smaller one, such as 0 or 255, can come out of a calculation.


def band_codings(array: xr.DataArray, count: int, label: str) -> list[Coding]:
    """What is still to be applied to each band. xarray moves what it has applied elsewhere."""
    if array.dtype == bool:
        return [Coding()] * count

    def each(listed: str, shared: Any) -> list[Any]:
        if own := per_band(array, listed, count):
            return own
        distinct = np.unique(array.attrs.get(listed, []))
        if len(distinct) > 1:
            raise PatchimpError(
                f"{label} lists {listed} for bands that it no longer numbers. Select bands "
                "without drop=True, or open the file with mask_and_scale=True."
            )
        return [distinct[0] if len(distinct) else shared] * count

    attrs, valid = array.attrs, _valid_range(array)
    names = ("_FillValue", "missing_value", "nodata")
    shared = [code for name in names for code in _numbers(attrs.get(name, []))]
    packing = array.encoding.get("scale_factor", 1), array.encoding.get("add_offset", 0)
    codings = [
        Coding(tuple(np.atleast_1d(codes)), scale, offset, valid, packing)
        for codes, scale, offset in zip(
            each("nodatavals", shared),
            each("scales", attrs.get("scale_factor", 1)),
            each("offsets", attrs.get("add_offset", 0)),
            strict=True,
        )
    ]
    if _is_as_read(array):
        missed = _missed_by_xarray(array)
        return [coding.with_codes(missed) for coding in codings]
    if any(c.is_scaled for c in codings) and (array.dtype.kind == "f" or _was_gdals(array)):
        raise PatchimpError(
            f"{label} was computed from a raster whose scale or offset it still carries, and they "
            "may no longer fit. Open that raster with mask_and_scale=True; or, if these are the "
            "final values, pass it with .drop_attrs(deep=False)."
        )
    codes = {float(code) for coding in codings for code in coding.nodata if code is not None}
    is_doubtful = not all(np.isnan(code) or _has_survived(code, array) for code in codes)
    return [coding._replace(is_inherited=is_doubtful) for coding in codings]


def per_band(array: xr.DataArray, attribute: str, count: int) -> list[Any] | None:
    """An attribute that rioxarray lists for every band of the file, for the bands still here."""
    listed: Any = array.attrs.get(attribute)
    if np.ndim(listed) != 1:
        return None
    numbers = np.atleast_1d(array["band"]) if "band" in array.coords else np.empty(0)
    is_from_file = numbers.dtype.kind in "iu" and 1 <= numbers.min() <= numbers.max() <= len(listed)
    if is_from_file and len(numbers) == count:
        return [listed[number - 1] for number in numbers]
    return list(listed) if len(listed) == count else None


def _numbers(attribute: Any) -> list[float]:
    """An attribute's numbers, which some writers give as text."""
    numbers = np.ravel(attribute)
    if numbers.dtype.kind not in "iuf":
        numbers = pd.to_numeric(numbers.astype(object), errors="coerce")
    return list(numbers[~np.isnan(numbers)])


def _missed_by_xarray(array: xr.DataArray) -> list[float]:
    """Codes of another type than the cells, which xarray looks for exactly and so in vain."""
    codes = np.ravel(array.encoding.get("missing_value", []))
    is_missed = codes.dtype.kind not in "iu" and codes.dtype != array.encoding.get("dtype")
    return _numbers(codes) if is_missed and array.encoding.get("dtype", "") in ("f4", "f8") else []


def _is_as_read(array: xr.DataArray) -> bool:
    """Arithmetic keeps the attributes that a reader leaves, but loses its encoding."""
    encoding = array.encoding
    if "dtype" in encoding:
        return True
    if "rasterio_dtype" in encoding:  # which `copy(data=...)` keeps too
        return bool(array.dtype == encoding["rasterio_dtype"])
    return "source" in encoding or ("grid_mapping" in encoding and not _was_gdals(array))


def _was_gdals(array: xr.DataArray) -> bool:
    is_numbered = "band" in array.coords and array["band"].dtype.kind in "iu"
    return is_numbered or "AREA_OR_POINT" in array.attrs


def _has_survived(code: float, array: xr.DataArray) -> bool:
    """Whether a negative code is still there, and no other value is negative as its blends are."""
    if code > -_SMALLEST_SAFE_CODE or is_lazy(array.data):
        return False
    negative = array.values[array.values < 0]
    return bool(negative.size and np.allclose(negative, code, rtol=1e-6))


def _valid_range(array: xr.DataArray) -> tuple[float, float] | None:
    """The bounds that netCDF's conventions set, which GDAL applies and xarray does not."""
    attrs, encoding = array.attrs, array.encoding
    if "source" not in encoding or "rasterio_dtype" in encoding:
        return None
    stored = np.dtype(encoding.get("dtype", array.dtype))
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    slack = 0.5 if stored.kind in "iu" else 0  # as unpacking rounds

    def unpacked(low: float, high: float) -> list[float]:
        return sorted(float(scale) * end + float(offset) for end in (low - slack, high + slack))

    ranges = []
    unwritten = _UNWRITTEN.get(stored.str[1:])
    if unwritten and not {"_FillValue", "_Unsigned"} & {*attrs, *encoding}:
        inside = unwritten - np.sign(unwritten) if slack else unwritten / 2
        ranges.append(unpacked(inside, np.inf) if inside < 0 else unpacked(-np.inf, inside))
    declared = {name: np.ravel(attrs[name]) for name in _BOUNDS if name in attrs}
    for name, ends in declared.items():
        bounds = {"valid_min": [*ends, np.inf], "valid_max": [-np.inf, *ends]}.get(name, ends)
        if ends.dtype.kind in "iuf" and len(bounds) == 2 and bounds[0] < bounds[1]:
            # They should be packed as the cells are, but some centres give them as values.
            is_packed = not slack or ends.dtype.kind != "f"
            ranges.append(unpacked(*map(float, bounds)) if is_packed else list(map(float, bounds)))
    if not ranges:
        return None
    return max(low for low, _ in ranges), min(high for _, high in ranges)
