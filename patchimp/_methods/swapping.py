"""The settings of the methods that swap with donors from a block or class, and score the loss."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.ground import metres
from patchimp._core.strata import Within, check_within
from patchimp._methods.method import Method
from patchimp._methods.skill import MetricChoice, check_metric


@dataclass(frozen=True, kw_only=True, eq=False)
class Swapping(Method):
    """The base of the methods that take `draws`, `within`, `metric` and `seed`."""

    draws: int = 5
    within: Within = None
    metric: MetricChoice = None
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metric(self.metric)
        check_within(self.within)
        if pd.api.types.is_list_like(self.within):
            self._set("within", private_copy(self.within))

    def _donors_phrase(self) -> str:
        """Say where the donors come from, to follow the method's name; nothing if anywhere."""
        if self.within is None:
            return ""
        if isinstance(self.within, Real):
            return f" within blocks of {float(self.within):.12g}"
        if not isinstance(self.within, str):
            return " within given labels"
        if metres(self.within):
            return f" within blocks of {self.within}"
        return f" within {self.within}"


def private_copy(array_like: Any) -> xr.DataArray | pd.Series | np.ndarray:
    """Copy the user's array, so that editing theirs cannot change a frozen method."""
    if isinstance(array_like, xr.DataArray | pd.Series):
        return array_like.copy()
    if np.ndim(array_like) == 1:
        return pd.Series(array_like, copy=True)
    return np.array(array_like)
