"""The time axis of a cube, and which of its steps a date takes."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._rasters.dates import (
    MOMENTS_PER_DAY,
    MOMENTS_PER_YEAR,
    NEW_YEAR,
    NO_DATE,
    day_of_month,
    is_midnight,
    is_whole_year,
    moments,
)

NO_STEP = -1

_TIME_NAMES = {"time", "t", "date", "year", "years", "valid_time"}
_UNITS_SINCE = re.compile(r"\s*(?P<unit>\w+?)s? since (?P<epoch>.+)", re.IGNORECASE)
_MONTHS_PER_UNIT = {"month": 1, "year": 12}

Variables: TypeAlias = Mapping[Hashable, xr.Variable]


class Steps(NamedTuple):
    """The moments at which a cube's steps begin and end, in the order of its time axis."""

    starts: np.ndarray
    ends: np.ndarray | None = None
    """The first moment after each step. Without them, a step lasts until the next one begins."""

    def step_of_each(self, point_moments: np.ndarray) -> np.ndarray:
        """Return the position of the step that holds each point's date, or NO_STEP.

        Moments are dates as numbers. A bare year takes its own first step, unless the bounds of
        another hold its 1 January. Both the dates and the positions are (point,).
        """
        is_year = is_whole_year(point_moments)
        with_years_as_1_january = np.where(is_year, point_moments + NEW_YEAR, point_moments)
        steps = self._latest_begun(with_years_as_1_january)
        first_in_year = self._first_in_year(point_moments[is_year])
        takes_first = first_in_year != NO_STEP
        if self.ends is not None:
            takes_first &= steps[is_year] == NO_STEP
        steps[is_year] = np.where(takes_first, first_in_year, steps[is_year])
        return steps

    def _first_in_year(self, years: np.ndarray) -> np.ndarray:
        """Return the position of the first step that begins in each year, or NO_STEP.

        ``years`` and ``starts`` are moments, which are numbers that sort as dates do.
        """
        steps_by_start = np.argsort(self.starts)
        begun_count = np.searchsorted(self.starts[steps_by_start], years)
        next_to_begin = np.append(steps_by_start, NO_STEP)[begun_count]
        begins_in_year = self.starts[next_to_begin] < years + MOMENTS_PER_YEAR
        return np.where(begins_in_year, next_to_begin, NO_STEP)

    def _latest_begun(self, point_moments: np.ndarray) -> np.ndarray:
        """Return the latest step to have begun by each date, or NO_STEP if it has ended too.

        The dates, ``starts`` and ``ends`` are all moments, which are numbers that sort as dates do.
        """
        steps_by_start = np.argsort(self.starts)
        begun_count = np.searchsorted(self.starts[steps_by_start], point_moments, side="right")
        latest_begun = np.append(NO_STEP, steps_by_start)[begun_count]
        if self.ends is None:
            return latest_begun
        return np.where(point_moments < self.ends[latest_begun], latest_begun, NO_STEP)


def decode_dates(numbers: xr.Variable) -> xr.Variable:
    """Turn numbers in units such as "days since 1970" into dates, if that can be done."""
    units = _UNITS_SINCE.fullmatch(str(numbers.attrs.get("units")))
    if not units or numbers.dtype.kind not in "iuf" or numbers.ndim != 1:
        return numbers
    months_per_unit = _MONTHS_PER_UNIT.get(units["unit"].lower())
    try:
        if months_per_unit is None:
            return xr.coders.CFDatetimeCoder().decode(numbers.to_base_variable()).load()
        # CF gives months and years no fixed length. A fraction, as in 0.5, is taken for that month.
        epoch = pd.Timestamp(units["epoch"]).tz_localize(None)
        month_counts = np.floor(numbers.values * months_per_unit + 1e-3)
        dates = pd.DatetimeIndex([epoch + pd.DateOffset(months=int(n)) for n in month_counts])
    except (ValueError, OverflowError, ImportError):
        return numbers
    return xr.Variable(numbers.dims, dates, encoding=_metadata(numbers))


def time_dim(array: xr.DataArray) -> Hashable | None:
    """Return the dimension of dates or years, among those before y and x."""
    candidates = array.dims[:-2]
    for dim in candidates:
        labels = decode_dates(array[dim].variable).to_index()
        if len(labels) and hasattr(labels[0], "year"):
            return dim
    for dim in candidates:
        if str(dim).lower() in _TIME_NAMES or array[dim].attrs.get("axis") == "T":
            return dim
    return None


def read_steps(array: xr.DataArray, dim: Hashable, other_variables: Variables, label: str) -> Steps:
    """Return the steps along a time dimension, by their CF bounds if the axis names any.

    ``other_variables`` are those of the array's Dataset, among which the bounds should be.
    Dates are held as moments, which are numbers that sort as the dates do.
    """
    axis = array[dim].variable
    is_undecoded = decode_dates(axis).dtype.kind in "iuf" and "since" in str(axis.attrs)
    if dim not in array.coords or is_undecoded:
        raise PatchimpError(f"The steps along {dim!r} of {label} have no known dates. Assign them.")
    step_dates = _moments_of(axis, f"{dim!r} of {label}")
    if (step_dates == NO_DATE).any() or len(np.unique(step_dates)) < len(step_dates):
        raise PatchimpError(
            f"Steps of {label} lack a date or share one, so it is unclear which a point should "
            f"take. Merge those of one date first, as in .groupby({dim!r}).mean()."
        )

    bounds_name = _metadata(axis).get("bounds")
    if bounds_name is None:
        return Steps(step_dates)
    bounds = _bounds_among(other_variables, axis, label)
    if bounds is None:
        bounds = _bounds_in_file(axis, step_dates, label)
    if bounds is not None:
        return _bounded_steps(step_dates, bounds)
    if _are_plainly_starts(step_dates):
        return Steps(step_dates)
    raise PatchimpError(
        f"The steps of {label} have their bounds in {bounds_name!r}, which is absent or does not "
        "fit them, and their dates may be the middles of periods. Pass a Dataset that holds those "
        f"bounds, or give each step the date on which it begins, with .assign_coords({dim}=...)."
    )


def _metadata(variable: xr.Variable) -> dict[str, str]:
    """Return a variable's attributes, with those that xarray moved aside as it decoded it."""
    return {**variable.encoding, **variable.attrs}


def _moments_of(dates: xr.Variable, label: str) -> np.ndarray:
    """Turn a variable of dates into numbers that sort as they do. ``label`` is for messages."""
    return moments(pd.Series(decode_dates(dates).to_index()), label)


def _bounds_among(variables: Variables, axis: xr.Variable, label: str) -> np.ndarray | None:
    """Return the (step, 2) start and end of a time axis's steps, if ``variables`` has them.

    They are moments, which are numbers that sort as dates do. ``label`` is for messages.
    """
    [dim], metadata = axis.dims, _metadata(axis)
    variable = variables.get(metadata.get("bounds"))
    if variable is None or variable.sizes.get(dim) != axis.size or variable.size != 2 * axis.size:
        return None
    # CF lets bounds go without units and a calendar, and take those of their axis.
    axis_attrs = {key: metadata[key] for key in ("units", "calendar") if key in metadata}
    flat_bounds = xr.Variable(
        "edge", variable.transpose(dim, ...).values.ravel(), axis_attrs | variable.attrs
    )
    try:
        bounds = np.sort(_moments_of(flat_bounds, label).reshape(-1, 2), axis=1)
    except PatchimpError:
        return None
    # Resampling a Dataset averages its bounds too, and they then miss their own steps.
    step_dates, (starts, ends) = _moments_of(axis, label), bounds.T
    holds_its_date = (starts != NO_DATE) & (starts <= step_dates) & (step_dates <= ends)
    return bounds if holds_its_date.all() else None


def _bounds_in_file(axis: xr.Variable, step_dates: np.ndarray, label: str) -> np.ndarray | None:
    """Look the (step, 2) bounds up in the file of a time axis, as no DataArray can hold them.

    They and ``step_dates`` are moments, which are numbers that sort as dates do.
    """
    [dim], path = axis.dims, axis.encoding.get("source")
    if not isinstance(path, str) or not Path(path).is_file():
        return None
    try:
        with xr.open_dataset(path, decode_times=False, decode_timedelta=False) as dataset:
            file_axis = dataset.variables[dim]
            file_step_dates = _moments_of(file_axis, label)
            file_bounds = _bounds_among(dataset.variables, file_axis, label)
        steps_in_file = pd.Index(file_step_dates).get_indexer(pd.Index(step_dates))
    except (OSError, ValueError, KeyError, pd.errors.InvalidIndexError):
        return None
    if file_bounds is None or (steps_in_file < 0).any():
        return None
    return file_bounds[steps_in_file]


def _bounded_steps(step_dates: np.ndarray, bounds: np.ndarray) -> Steps:
    """Return the steps between (step, 2) bounds, or from their dates if the bounds overlap.

    All are moments, which are numbers that sort as dates do.
    """
    starts, ends = bounds.T
    steps_by_start = np.argsort(starts)
    time_between_steps = starts[steps_by_start][1:] - ends[steps_by_start][:-1]
    if (starts == ends).any() or (time_between_steps < 0).any():  # instants, or running means
        return Steps(step_dates)
    if time_between_steps.size and (time_between_steps > 0).all():
        # No step ends where the next begins, so each names its last day, as 31 January does.
        ends = (ends // MOMENTS_PER_DAY + 1) * MOMENTS_PER_DAY
    return Steps(starts, ends)


def _are_plainly_starts(step_dates: np.ndarray) -> bool:
    """Tell whether steps' dates, as numbers, all begin months, or the days of a daily series."""
    is_monthly = (day_of_month(step_dates) == 1).all()
    is_daily = (np.diff(np.sort(step_dates)) == MOMENTS_PER_DAY).any()
    return bool(is_midnight(step_dates).all() and (is_monthly or is_daily))
