"""From a kind's jackknife to the margins and the q-values of a table."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.strata import Within
from patchimp._report.clusters import in_words
from patchimp._report.jackknife import Deletions, Design, Spread, clusterings_tried, widest
from patchimp._report.kinds.kind import Facet

# What an interval is about. It says nothing of how the features would rank in another area.
SCOPE = "the sampled area"


class Uncertainty(NamedTuple):
    """How well each feature's importance is known, at one set of points."""

    spreads: np.ndarray  # (feature, clustering, variance and degrees of freedom); NaN if unknown
    ci: float

    @property
    def margins(self) -> np.ndarray:
        """Half of each feature's interval."""
        return widest(self.spreads, self.ci)[0]

    def q_values(self, importance: np.ndarray) -> np.ndarray:
        """Return each feature's false discovery rate, if it and all surer ones are called real.

        A feature's p-value is one-sided, and the largest among the clusterings that were tried.
        """
        from scipy.special import stdtr
        from scipy.stats import false_discovery_control

        variance, freedom = np.moveaxis(self.spreads, -1, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            t_values = importance[:, None] / np.sqrt(variance)
        p_values = stdtr(freedom, -t_values)
        p_values[(importance[:, None] == 0) & (variance == 0)] = 1  # the models ignore the feature
        p_values = np.where(clusterings_tried(self.spreads, self.ci), p_values, 0).max(axis=1)
        is_known = ~np.isnan(p_values)
        q_values = np.full(len(p_values), np.nan)
        if is_known.any():
            q_values[is_known] = false_discovery_control(p_values[is_known])
        return q_values


def check_interval(ci: object, clusters: Within) -> None:
    """Check `ci`, and that `clusters` is not given in vain."""
    is_default = isinstance(clusters, str) and clusters == "auto"
    if ci is None and not is_default:
        raise PatchimpError("`clusters` only affects the intervals. Add ci=0.95, or leave it out.")
    if ci is not None and (not isinstance(ci, Real) or not 0 < float(ci) < 1):
        raise PatchimpError(f"`ci` must lie between 0 and 1, such as 0.95, not {ci!r}.")


def uncertainties(facet: Facet, deletions: Deletions, ci: float) -> tuple[list[Uncertainty], str]:
    """Return one for each of the facet's sets of points, and the clusters used, in words."""
    designs = deletions.designs
    _explain_lacks(facet, designs)
    spreads: list[list[list[Spread]]] = [[] for _ in designs]  # (set, feature, clustering)
    for feature in deletions.features:
        for design, of_set in zip(designs, spreads, strict=True):
            unknown = [Spread(np.nan, np.nan)]
            of_set.append(design.spread(feature) if design.is_possible else unknown)
    by_set = [Uncertainty(np.array(of_set), ci) for of_set in spreads]
    used = []
    for design, uncertainty in zip(designs, by_set, strict=True):
        if design.is_possible:
            _, n_tried = widest(uncertainty.spreads, ci)
            used.append(design.clusterings[:n_tried])
    return by_set, in_words(used)


def baseline_margin(design: Design[Any], ci: float) -> float:
    """Return half of the interval of the baseline skill, or NaN if there is none."""
    spreads = design.baseline_spread() if design.is_possible else None
    if spreads is None:
        return np.nan
    return Uncertainty(np.array([spreads]), ci).margins.item()


def _explain_lacks(facet: Facet, designs: Sequence[Design[Any]]) -> None:
    """Refuse if no interval is possible; else warn, once for all groups, of any lack or doubt."""
    cause = (
        "without one of the clusters, too few points are left, or only one value or class of the "
        "target. Score more points. Use smaller `clusters` only if those are independent too."
    )
    if not any(design.is_possible for design in designs):
        if "target" not in facet.key:
            raise PatchimpError(f"No interval is possible: {cause}")
        # One rare species must not end the table of all the others.
        warn(f"No interval is possible for {facet.key['target']!r}: {cause}")
        return
    lacking, doubts = [], {}
    for key, design in zip(facet.keys, designs, strict=True):
        if not design.is_possible:
            lacking.append(key.get("group"))
        elif doubt := design.doubt():
            doubts[key.get("group")] = doubt
    if lacking:
        warn(f"No interval is possible in the groups {listing(lacking)}: {cause}")
    if doubts:
        where = f" This holds for the groups {listing(doubts)}." if facet.groups else ""
        warn(next(iter(doubts.values())) + where)
