"""The settings of the methods that swap with donors from a block or class, and score the loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.ground import metres
from patchimp._core.strata import Within, check_within
from patchimp._methods.method import Method
from patchimp._methods.skill import check_metric


@dataclass(frozen=True, kw_only=True, eq=False)
class Swapping(Method):
    draws: int = 5
    within: Within = None
    metric: str | Callable[..., Any] | None = None
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metric(self.metric)
        check_within(self.within)
        if pd.api.types.is_list_like(self.within):
            self._set("within", own_copy(self.within))

    def _where(self) -> str:
        if self.within is None:
            return ""
        if isinstance(self.within, Real):
            return f" within blocks of {float(self.within):.12g}"
        if isinstance(self.within, str) and metres(self.within):
            return f" within blocks of {self.within}"
        return f" within {self.within if isinstance(self.within, str) else 'given labels'}"


def own_copy(values: Any) -> Any:
    """A copy, so that editing the caller's array cannot change a frozen method."""
    if isinstance(values, xr.DataArray | pd.Series):
        return values.copy()
    return pd.Series(values, copy=True) if np.ndim(values) == 1 else np.array(values)
