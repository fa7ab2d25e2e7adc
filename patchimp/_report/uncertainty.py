"""From the spreads of some estimates under several clusterings to their margins and q-values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchimp._report.jackknife import Spread

# Where spatial clusters widen an interval by more than this, still larger ones are tried.
_SIGN_OF_DEPENDENCE = 1.5
_DECLARED, _FINE, _COARSE = range(3)  # the order of a design's clusterings


class Uncertainty(NamedTuple):
    """How well some estimates are known, such as the features' importances at one set of points."""

    variance: np.ndarray  # (estimate, clustering); NaN if unknown
    degrees_of_freedom: np.ndarray  # (estimate, clustering)
    ci: float

    @classmethod
    def from_spreads(cls, spreads: Sequence[Sequence[Spread]], ci: float) -> Uncertainty:
        """Gather the spreads, by estimate and then by clustering, for intervals at level ``ci``."""
        variance, freedom = np.moveaxis(np.array(spreads, float), -1, 0)
        return cls(variance, freedom, ci)

    @property
    def margins(self) -> np.ndarray:
        """Half of each estimate's interval, which is the widest among the clusterings tried."""
        return np.where(self._is_tried, self._half_widths, 0).max(axis=1)

    @property
    def n_clusterings_tried(self) -> int:
        """How many of the clusterings came into the interval of any estimate."""
        return int(self._is_tried.any(axis=0).sum())

    def q_values(self, importance: np.ndarray) -> np.ndarray:
        """Return each feature's false discovery rate, if it and all surer ones are called real."""
        from scipy.stats import false_discovery_control

        p_values = self._p_values(importance)  # (feature,)
        is_known = ~np.isnan(p_values)
        q_values = np.full(len(p_values), np.nan)
        if is_known.any():
            q_values[is_known] = false_discovery_control(p_values[is_known])
        return q_values

    def _p_values(self, importance: np.ndarray) -> np.ndarray:
        """Return each feature's largest one-sided p-value among the clusterings tried."""
        from scipy.special import stdtr

        with np.errstate(divide="ignore", invalid="ignore"):
            t_values = importance[:, None] / np.sqrt(self.variance)
        p_values = stdtr(self.degrees_of_freedom, -t_values)  # (feature, clustering)
        is_ignored_by_the_models = (importance[:, None] == 0) & (self.variance == 0)
        p_values[is_ignored_by_the_models] = 1
        return np.where(self._is_tried, p_values, 0).max(axis=1)

    @property
    def _half_widths(self) -> np.ndarray:
        """Half of Student's interval, (estimate, clustering)."""
        from scipy.special import stdtrit

        return stdtrit(self.degrees_of_freedom, (1 + float(self.ci)) / 2) * np.sqrt(self.variance)

    @property
    def _is_tried(self) -> np.ndarray:
        """Whether each (estimate, clustering) counts towards the interval.

        The clusterings are the user's declared one, then fine and coarse spatial ones. The coarse
        is noisy, so it counts only where the fine widened the interval, which shows spatial
        dependence.
        """
        is_tried: np.ndarray = np.ones(self.variance.shape, bool)
        if is_tried.shape[1] > _COARSE:
            widths = self._half_widths
            is_tried[:, _COARSE] = widths[:, _FINE] > _SIGN_OF_DEPENDENCE * widths[:, _DECLARED]
        return is_tried
