"""The kind of result that holds local effects, and ranks by the spread of their curves."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from patchimp._core.strata import Within
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.effects import intervals, table
from patchimp._report.kinds.explanation import ExplanationKind, as_percentage, label_with_output
from patchimp._report.kinds.kind import Facet, Importances
from patchimp._report.layout import Layout

_GRIDS = ("edge_value", "edge_label")
_ACCUMULATED = Layout(
    needed=(
        "local_effect",
        "feature_value",
        *_GRIDS,
        "first_level",
        "baseline_prediction",
        "weight",
    ),
    variables_by_dimension={
        "model": (),
        "feature": ("local_effect", "feature_value", *_GRIDS, "first_level"),
    },
    by_model_and_point=("local_effect", "class_effect", "baseline_prediction"),
    without_points=(*_GRIDS, "first_level"),
)
_PARTIAL = Layout(
    needed=("edge_prediction", "feature_value", *_GRIDS, "baseline_prediction", "weight"),
    variables_by_dimension={
        "model": (),
        "feature": ("edge_prediction", "feature_value", *_GRIDS),
        "edge": ("edge_prediction", *_GRIDS),
    },
    by_model_and_point=("edge_prediction", "baseline_prediction"),
    without_points=_GRIDS,
)


class EffectsKind(ExplanationKind):
    name = "effects"
    figures = ("curves", "bar")

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return an `Effects` result with its usual dimensions, and "effect" as its metric."""
        layout = _PARTIAL if table.is_partial(result) else _ACCUMULATED
        result = self.checked_and_loaded(result, layout, largest=layout.needed[:1])
        return result.assign_coords(metric=["effect"])

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Return the SD of each feature's curve, for each of the facet's sets of points."""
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
        """Write a label such as "SD of the effect on predicted clay", in percent if relative."""
        label = label_with_output("SD of the effect", results, preposition="on")
        return as_percentage(label, is_relative)
