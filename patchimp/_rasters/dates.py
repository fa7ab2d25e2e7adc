"""Dates as *moments*: whole numbers that sort as the dates do, in any calendar.

A moment counts every month as 32 days, so 30 February has one too. Moments can be compared, but
their differences are no lengths of time. A whole year is the month 0, just before its January.
"""

import datetime
import math
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing

NO_DATE = np.iinfo(np.int64).min
MOMENTS_PER_DAY = 24 * 60 * 60 * 10**6

# The parts of a date after its year, and how many values are set aside for each.
_ROOM_FOR = {"month": 13, "day": 32, "hour": 24, "minute": 60, "second": 60, "microsecond": 10**6}
MOMENTS_PER_YEAR = math.prod(_ROOM_FOR.values())
NEW_YEAR = (_ROOM_FOR["day"] + 1) * MOMENTS_PER_DAY  # from a whole year to its 1 January
_YEAR = re.compile(r"\s*\d{4}\s*")
_DECIMAL_YEAR = re.compile(r"\d{4}\.\d{3,}|\d{4}\.0")
_FIRST_YEAR, _LAST_YEAR = 1000, 9999  # A smaller number is more likely a day or a step's number.

Date: TypeAlias = Any  # of datetime, pandas or cftime, which share no base class


def moments(dates: pd.Series, label: str) -> np.ndarray:
    """Turn dates, ISO text or years into moments: whole numbers that sort as the dates do.

    A gap is NO_DATE, and a year is its 1 January. ``label`` says in a message whose dates they are.
    """
    distinct_position_of_row, distinct_dates = pd.factorize(dates)
    distinct_moments = []
    for date in distinct_dates:
        try:
            distinct_moments.append(_moment(_parsed(date)))
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise PatchimpError(
                f"{label} must hold years, or dates that begin with the year, as 2020-06-30 does, "
                f"but it holds {listing([date])}. Convert it with pandas.to_datetime, giving its "
                "`format`."
            ) from error
    _refuse_unclear_decimals(distinct_dates, label)
    # A gap has the position -1.
    return np.array([*distinct_moments, NO_DATE], np.int64)[distinct_position_of_row]


def moments_or_years(dates: pd.Series, label: str) -> np.ndarray:
    """Turn dates into moments, which are whole numbers that sort as the dates do.

    A bare year becomes the moment of its month 0, just before January, so that `is_whole_year` can
    tell it from its first day. ``label`` says in a message whose dates they are.
    """
    moments_of_days = moments(dates, label)
    distinct_position_of_row, distinct_dates = pd.factorize(dates)
    numeric_dates = [_as_number(date) for date in distinct_dates]
    # Among fractions of years, 2020.0 is the start of that year.
    if any(number is not None and number % 1 for number in numeric_dates):
        return moments_of_days
    is_year = np.array([*map(_is_bare_year, distinct_dates), False])[distinct_position_of_row]
    return moments_of_days - NEW_YEAR * is_year


def is_whole_year(moments: np.ndarray) -> np.ndarray:
    """Tell which moments, or dates as whole numbers, stand for a bare year and no day in it."""
    return (moments % MOMENTS_PER_YEAR == 0) & (moments != NO_DATE)


def is_midnight(moments: np.ndarray) -> np.ndarray:
    """Tell which moments, or dates as whole numbers, lie at the very start of a day."""
    return moments % MOMENTS_PER_DAY == 0


def day_of_month(moments: np.ndarray) -> np.ndarray:
    """Return the day of each moment, which is a date packed into a whole number."""
    return moments // MOMENTS_PER_DAY % _ROOM_FOR["day"]


def _as_number(date: object) -> float | None:
    """Return a date that is given as a number, such as 2020, 2020.458 or 20200616; else None."""
    if isinstance(date, str):
        return float(date) if _DECIMAL_YEAR.fullmatch(date) else None
    if isinstance(date, np.datetime64) or hasattr(date, "year"):
        return None
    return float(date)  # type: ignore[arg-type]


def _is_bare_year(date: object) -> bool:
    """Tell whether a date names only a year: as a number, as text or as a pandas period."""
    if isinstance(date, pd.Period):
        return date.start_time.is_year_start and date.end_time.is_year_end
    number = _as_number(date)
    if number is not None:
        return number <= _LAST_YEAR
    return isinstance(date, str) and _YEAR.fullmatch(date) is not None


def _parsed(date: Any) -> Date:
    """Turn any accepted spelling of a date into an object with a year, a month and so on."""
    number = _as_number(date)
    if number is not None:
        return _date_of_number(number)
    if isinstance(date, pd.Period):
        return date.start_time
    if isinstance(date, str):
        return pd.to_datetime(date.strip(), format="ISO8601")
    if isinstance(date, np.datetime64 | datetime.date):
        return pd.Timestamp(date)
    return date  # one of cftime's, in a calendar of its own


def _date_of_number(number: float) -> datetime.datetime:
    """Read a year, a year with a fraction, or the eight digits of a date such as 20200616."""
    if number > _LAST_YEAR:
        # Without the padding, six digits would be read as a year, a month and a day.
        return datetime.datetime.strptime(f"{number:.10g}".rjust(8), "%Y%m%d")
    if number < _FIRST_YEAR:
        raise ValueError(number)
    new_year = datetime.datetime(int(number), 1, 1)
    next_new_year = datetime.datetime(int(number) + 1, 1, 1)
    return new_year + (next_new_year - new_year) * (number % 1)


def _refuse_unclear_decimals(dates: Iterable[object], label: str) -> None:
    """Refuse numbers such as 2020.11, unless the others show that they are fractions of years."""
    years = []
    for date in dates:
        number = _as_number(date)
        if number is not None and number <= _LAST_YEAR:
            years.append(number)
    fractional_years = [year for year in years if year % 1]
    if not fractional_years:
        return

    # Three decimals are all that float32 keeps of a year.
    fractions = {round(year % 1, 3) for year in fractional_years}
    # Months and days of the year, padded with zeros, reach no further than .366.
    may_be_padded = max(fractions) <= 0.366
    unpadded_months = {float(f"0.{month}") for month in range(1, 13)}
    is_mid_year = fractions == {0.5}
    may_be_unpadded = fractional_years == years and fractions <= unpadded_months and not is_mid_year
    if may_be_padded or may_be_unpadded:
        raise PatchimpError(
            f"{label} holds the number {max(fractional_years):.8g}, whose decimals may be a month "
            "or a day, or may be a fraction of the year. Write dates with hyphens, as in 2020-11 "
            "or 2020-11-30."
        )


def _moment(date: Date) -> int:
    """Pack a date into a whole number that sorts as dates do, in any calendar.

    Each part, from the month down, is a digit with ``room`` for all of its values.
    """
    if date is pd.NaT:
        return NO_DATE
    if getattr(date, "tzinfo", None):
        date = date.tz_convert("UTC")
    moment = int(date.year)
    for part, room in _ROOM_FOR.items():
        moment = moment * room + int(getattr(date, part))
    return moment
