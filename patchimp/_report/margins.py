"""What all intervals share: from variances under several clusterings to margins."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Protocol

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.strata import Within
from patchimp._report.clusters import Clustering, in_words
from patchimp._report.facets import Facet

# Where spatial clusters widen an interval by more than this, still larger ones are tried.
_SIGN_OF_DEPENDENCE = 1.5


def check_interval(ci: Any, clusters: Within) -> None:
    """Check `ci`, and that `clusters` is not given in vain."""
    is_default = clusters is None or (isinstance(clusters, str) and clusters == "auto")
    if ci is None and not is_default:
        raise PatchimpError("`clusters` only affects the intervals. Add ci=0.95, or leave it out.")
    if ci is not None and (not isinstance(ci, Real) or not 0 < float(ci) < 1):
        raise PatchimpError(f"`ci` must lie between 0 and 1, such as 0.95, not {ci!r}.")


def check_each_once(result: xr.Dataset) -> None:
    """Refuse an interval for a resampled result."""
    if not result.get_index("point").is_unique:
        raise PatchimpError(
            "No valid interval is known for a result that repeats points. Select each once."
        )


def check_held_out(result: xr.Dataset) -> None:
    """Refuse an interval for scores on training rows."""
    in_sample = result["model"].values[result["n_in_sample"].values > 0]
    if in_sample.size:
        raise PatchimpError(
            f"No valid interval is known for in-sample scores (of {listing(in_sample)}), as "
            "training rows are not a fresh sample. Score held-out rows or fold "
            "models, or leave out `ci`."
        )


class Design(Protocol):
    """The deletions behind the intervals of one set of points."""

    clusterings: list[Clustering]  # the finest first

    def spread(self, feature: Any, /) -> list[tuple[float, float]]:
        """A feature's variance and degrees of freedom, under each clustering."""

    def doubt(self) -> str | None:
        """A warning, if the points lie in few of the finest clusters."""


# A design for each set of points, or None for one with too few; and what they read of each feature.
Deletions = tuple[Sequence[Design | None], Iterable[Any]]


def margins_of(
    facet: Facet, deletions: Deletions, ci: float, combine: str
) -> tuple[np.ndarray, str]:
    """Half of each (set, feature) interval, or NaN; and the clusters that were used, in words."""
    designs, features = deletions
    _explain(facet, designs, combine)
    spreads: list[list[Any]] = [[] for _ in designs]
    for feature in features:
        for design, found in zip(designs, spreads, strict=True):
            if design is not None:
                found.append(design.spread(feature))
    widths, used = np.full((len(designs), facet.result.sizes["feature"]), np.nan), []
    for number, design in enumerate(designs):
        if design is not None:
            widths[number], tried = widest(np.array(spreads[number]), ci)
            used.append(design.clusterings[:tried])
    return widths, in_words(used)


def _explain(facet: Facet, designs: Sequence[Design | None], combine: str) -> None:
    """Refuse if no interval is possible; else warn, once for all groups, of any lack or doubt."""
    can_pool = combine == "mean" and facet.result.sizes["model"] > 1
    cause = (
        "without one of the clusters, too few points are left for a model, or only one value or "
        "class of the target. Score more points"
        + (", or pool folds with combine='pooled'" if can_pool else "")
        + ". Use smaller `clusters` only if those are independent too."
    )
    if not any(designs) and "target" in facet.keys[0]:  # one rare species must not end a table
        return warn(f"No interval is possible for {facet.keys[0]['target']!r}: {cause}")
    if not any(designs):
        raise PatchimpError(f"No interval is possible: {cause}")
    labelled = [(key.get("group"), own) for key, own in zip(facet.keys, designs, strict=True)]
    if lacking := [label for label, design in labelled if design is None]:
        warn(f"No interval is possible in the groups {listing(lacking)}: {cause}")
    if doubts := {label: doubt for label, own in labelled if own and (doubt := own.doubt())}:
        where = f" This holds for the groups {listing(doubts)}." if facet.groups else ""
        warn(next(iter(doubts.values())) + where)
    return None


def widest(spreads: np.ndarray, ci: float) -> tuple[np.ndarray, int]:
    """Each feature's margin, and how many of the clusterings came into it.

    The spreads are (feature, clustering, variance and degrees of freedom), the finest first.
    """
    from scipy.special import stdtrit

    widths = stdtrit(spreads[..., 1], (1 + float(ci)) / 2) * np.sqrt(spreads[..., 0])
    if widths.shape[1] > 2:
        is_dependent = widths[:, 1] > _SIGN_OF_DEPENDENCE * widths[:, 0]
        widths[~is_dependent, 2] = 0
        widths = widths if is_dependent.any() else widths[:, :2]
    return widths.max(axis=1), widths.shape[1]


def degrees_of_freedom(values: np.ndarray) -> float:
    """Satterthwaite's: fewer than usual where a few clusters carry the variance."""
    count, variance = len(values), values.var()
    if variance == 0:
        return count - 1
    kurtosis = np.square(np.square(values - values.mean()) / variance).mean()
    return min(count - 1, 2 * count / (kurtosis - (count - 3) / (count - 1)))
