"""The kind of result that holds the departures of pairs, and ranks the pairs."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._report.contents import names
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.explanation import ExplanationKind, as_percentage, label_with_output
from patchimp._report.kinds.interactions import intervals, table
from patchimp._report.kinds.kind import Facet, Importances
from patchimp._report.layout import Layout

_LAYOUT = Layout(
    needed=("departure", "donor", "baseline_prediction", "weight"),
    variables_by_dimension={"model": (), "feature": ("departure",), "draw": ("departure", "donor")},
    by_model_and_point=("departure", "donor", "baseline_prediction"),
)


class InteractionsKind(ExplanationKind):
    name = "interactions"
    figures = ("matrix", "bar")
    ranked_noun = "pairs"
    identifying_variable = "observed"

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return the result with its usual dimensions, and each pair of features as one feature."""
        if {"departure", "feature", "partner"} <= set(result.variables):
            result = _by_pair(result)
        result = self.checked_and_loaded(result, _LAYOUT, largest=["departure"])
        return result.assign_coords(metric=["interaction"])

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Return the interaction of each pair of features, for each set of the facet's points."""
        return table.importances(facet, combine)

    def deletions(
        self,
        results: Sequence[xr.Dataset],
        masks_of_groups: Sequence[np.ndarray],
        clusters: Within,
        combine: str,
    ) -> Deletions:
        """Set up, but do not run, the jackknife of a result, or of its lead over a second.

        It has a design for each (point,) mask, and a reader of each feature's saved values.
        """
        return intervals.deletions(results, masks_of_groups, clusters, combine)

    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        """Write a label such as "Interaction in predicted clay", in percent if relative."""
        label = label_with_output("Interaction", results, preposition="in")
        return as_percentage(label, is_relative)


def pair_name(first: str, second: str) -> str:
    """Name a pair of features."""
    return f"{first} × {second}"


def _by_pair(result: xr.Dataset) -> xr.Dataset:
    """Return the result with each pair of a feature and a partner once, along ``feature``.

    The coordinates ``pair_first`` and ``pair_second`` hold a pair's features. They are in the
    order of the alphabet, so that every result gives a pair the same name.
    """
    places_of_pair: dict[tuple[str, str], tuple[int, int]] = {}
    for feature_place, feature in enumerate(names(result, "feature")):
        for partner_place, partner in enumerate(names(result, "partner")):
            if feature != partner:
                pair = min(feature, partner), max(feature, partner)
                places_of_pair.setdefault(pair, (feature_place, partner_place))
    if not places_of_pair:
        raise PatchimpError("This result has no pair left. Widen the selection that narrowed it.")

    departure = result.variables["departure"]
    by_two_features = departure.set_dims({"feature": 1, "partner": 1, **departure.sizes})
    by_two_features = by_two_features.transpose("feature", "partner", ...)
    of_pairs = [by_two_features.data[places] for places in places_of_pair.values()]
    by_pair = xr.Variable(("feature", *by_two_features.dims[2:]), np.stack(of_pairs))

    variables_of_features = ["interaction", "total_interaction", "feature", "partner", "screened"]
    result = result.drop_vars(["departure", *variables_of_features], errors="ignore")
    firsts, seconds = zip(*places_of_pair, strict=True)
    return result.assign(departure=by_pair).assign_coords(
        feature=[pair_name(*pair) for pair in places_of_pair],
        pair_first=("feature", list(firsts)),
        pair_second=("feature", list(seconds)),
    )
