"""Run a kind's jackknife over a facet's features, and say where it gives no sound interval."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.strata import Within
from patchimp._report.clusters import in_words
from patchimp._report.jackknife import Deletions, Design, Spread
from patchimp._report.kinds.kind import Facet
from patchimp._report.uncertainty import Uncertainty

# What an interval is about. It says nothing of how the features would rank in another area.
SCOPE = "the sampled area"

_UNKNOWN = Spread(np.nan, np.nan)


def check_interval(ci: object, clusters: Within) -> None:
    """Check `ci`, and that `clusters` is not given in vain."""
    is_default = isinstance(clusters, str) and clusters == "auto"
    if ci is None and not is_default:
        raise PatchimpError("`clusters` only affects the intervals. Add ci=0.95, or leave it out.")
    if ci is not None and (not isinstance(ci, Real) or not 0 < float(ci) < 1):
        raise PatchimpError(f"`ci` must lie between 0 and 1, such as 0.95, not {ci!r}.")


def uncertainties(facet: Facet, deletions: Deletions, ci: float) -> tuple[list[Uncertainty], str]:
    """Run the jackknife for every feature, at each of the facet's sets of points.

    Return an `Uncertainty` for each set, and the clusters that were used, in words.
    """
    designs = deletions.designs
    _report_missing_intervals(facet, designs)
    spreads_of_sets: list[list[list[Spread]]] = [[] for _ in designs]  # by feature and clustering
    for feature_data in deletions.features:
        for design, spreads in zip(designs, spreads_of_sets, strict=True):
            spreads.append(design.spread(feature_data) if design.is_possible else [_UNKNOWN])
    uncertainty_of_set = [Uncertainty.from_spreads(spreads, ci) for spreads in spreads_of_sets]
    clusterings_used = [
        design.clusterings[: uncertainty.n_clusterings_tried]
        for design, uncertainty in zip(designs, uncertainty_of_set, strict=True)
        if design.is_possible
    ]
    return uncertainty_of_set, in_words(clusterings_used)


def baseline_margin(design: Design[Any], ci: float) -> float:
    """Return half of the interval of the baseline skill, or NaN if there is none."""
    spreads = design.baseline_spread() if design.is_possible else None
    if spreads is None:
        return np.nan
    return Uncertainty.from_spreads([spreads], ci).margins.item()


def _report_missing_intervals(facet: Facet, designs: Sequence[Design[Any]]) -> None:
    """Refuse if no interval is possible; else warn of groups with none, or with few clusters.

    There is a design for each of the facet's groups of points.
    """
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
    impossible_groups, warning_of_group = [], {}
    for key, design in zip(facet.keys, designs, strict=True):
        if not design.is_possible:
            impossible_groups.append(key.get("group"))
            continue
        warning = design.few_clusters_warning()
        if warning is not None:
            warning_of_group[key.get("group")] = warning
    if impossible_groups:
        warn(f"No interval is possible in the groups {listing(impossible_groups)}: {cause}")
    if warning_of_group:
        first_warning = next(iter(warning_of_group.values()))
        where = f" This holds for the groups {listing(warning_of_group)}." if facet.groups else ""
        warn(first_warning + where)
