"""The dates of a cube's steps and of points, as numbers that compare in any calendar."""

import datetime
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing

NO_DATE = np.iinfo(np.int64).min

_TIME_NAMES = {"time", "t", "date", "year", "years", "valid_time"}
_PARTS = {"month": 13, "day": 32, "hour": 24, "minute": 60, "second": 60, "microsecond": 10**6}


def decoded(axis: xr.Variable) -> xr.Variable:
    """An axis in units such as "days since 1970" as dates; as it is if that cannot be done."""
    units = re.fullmatch(r"\s*(\w+?)s? since (.+)", str(axis.attrs.get("units")), re.IGNORECASE)
    if not units or axis.dtype.kind not in "iuf" or axis.ndim != 1:
        return axis
    try:
        if months := {"month": 1, "year": 12}.get(units[1].lower()):
            # CF gives these no fixed length. A fraction, as in 0.5, is taken for that month.
            start, counts = pd.Timestamp(units[2]), np.floor(axis.values * months + 1e-3)
            dates = [start.tz_localize(None) + pd.DateOffset(months=int(n)) for n in counts]
            return xr.Variable(axis.dims, pd.DatetimeIndex(dates))
        return xr.coders.CFDatetimeCoder().decode(axis.to_base_variable()).load()
    except (ValueError, OverflowError, ImportError):
        return axis


def time_dim(array: xr.DataArray) -> Hashable | None:
    """The dimension of dates or years, among those before y and x."""
    dims = array.dims[:-2]
    dated = (dim for dim in dims if _holds_dates(decoded(array[dim].variable).to_index()))
    named = (d for d in dims if str(d).lower() in _TIME_NAMES or array[d].attrs.get("axis") == "T")
    return next(dated, None) or next(named, None)


def step_moments(array: xr.DataArray, dim: Hashable, label: str) -> np.ndarray:
    """The moment of each step, which must all be known and differ."""
    axis = decoded(array[dim].variable)
    if dim not in array.coords or (axis.dtype.kind in "iuf" and "since" in str(axis.attrs)):
        raise PatchimpError(f"The steps along {dim!r} of {label} have no known dates. Assign them.")
    steps = moments(pd.Series(axis.to_index()), f"{dim!r} of {label}")
    if (steps == NO_DATE).any() or len(np.unique(steps)) < len(steps):
        raise PatchimpError(
            f"Steps of {label} lack a date or share one, so it is unclear which a point should "
            f"take. Merge those of one date first, as in .groupby({dim!r}).mean()."
        )
    return steps


def moments(values: pd.Series, label: str) -> np.ndarray:
    """Dates, ISO text or years as int64, with NO_DATE for gaps. A year is its 1 January."""
    places, distinct = pd.factorize(values)
    found = []
    for value in distinct:
        try:
            found.append(_moment(_as_date(value)))
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise PatchimpError(
                f"{label} must hold years, or dates that begin with the year, as 2020-06-30 does, "
                f"but it holds {listing([value])}. Convert it with "
                "pandas.to_datetime, giving its `format`."
            ) from error
    return np.array([*found, NO_DATE], np.int64)[places]


def latest_steps(steps: np.ndarray, when: np.ndarray) -> np.ndarray:
    """For each moment, the position of the latest step at or before it, or -1 if there is none."""
    order = np.argsort(steps)
    return np.append(-1, order)[np.searchsorted(steps[order], when, side="right")]


def _holds_dates(index: pd.Index) -> bool:
    return len(index) > 0 and hasattr(index[0], "year")


def _as_date(value: Any) -> Any:
    if isinstance(value, pd.Period):
        return value.start_time
    if isinstance(value, str) and not re.fullmatch(r"\d{4}\.\d{3,}|\d{4}\.0", value):
        return pd.to_datetime(value.strip(), format="ISO8601")
    if isinstance(value, np.datetime64 | datetime.date):
        return pd.Timestamp(value)
    if hasattr(value, "year"):  # one of cftime's, in a calendar of its own
        return value
    number = float(value)
    if number > 9999:
        return datetime.datetime.strptime(f"{number:.10g}".rjust(8), "%Y%m%d")
    if number < 1000:  # more likely a day of the year, or a step's number
        raise ValueError(number)
    start, end = (datetime.datetime(int(number) + later, 1, 1) for later in (0, 1))
    return start + (end - start) * (number % 1)


def _moment(date: Any) -> int:
    if date is pd.NaT:
        return NO_DATE
    date = date.tz_convert("UTC") if getattr(date, "tzinfo", None) else date
    number = int(date.year)
    for part, count in _PARTS.items():
        number = number * count + int(getattr(date, part))
    return number
