"""The kind of result that shares out each prediction, and ranks by mean size or by SAGE."""

import json
from collections.abc import Sequence

import numpy as np
import xarray as xr

from patchimp._core.strata import Within
from patchimp._report.contents import names
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.attribution import intervals, table
from patchimp._report.kinds.explanation import ExplanationKind, as_percentage, label_with_output
from patchimp._report.kinds.kind import Facet, Importances
from patchimp._report.layout import Layout

_NEEDED = (
    "attribution",
    "absolute_attribution",
    "baseline_prediction",
    "mean_prediction",
    "weight",
    "donor",
    "feature_value",
)
_SAGE_IN_WORDS = {"mse": "Squared error", "brier": "Brier score"}


class AttributionKind(ExplanationKind):
    name = "attribution"
    figures = ("beeswarm", "bar")
    point_map = "attribution"

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return a Shapley result with its usual dimensions, and the metrics that can rank it.

        These are "attribution" and, if it holds SAGE, the loss that SAGE shares out.
        """
        has_sage = _has_sage(result)
        variables_by_draw = (
            ("absolute_attribution", "sage") if has_sage else ("absolute_attribution",)
        )
        variables_by_feature = (
            "attribution",
            "attribution_se",
            "background_effect",
            *variables_by_draw,
        )
        variables_by_dimension = {
            "model": ("mean_prediction", "exact"),
            "feature": (*variables_by_feature, "feature_value"),
            "draw": (*variables_by_draw, "donor"),
        }
        layout = Layout(
            _NEEDED,
            variables_by_dimension,
            by_model_and_point=(*variables_by_feature, "baseline_prediction", "donor"),
        )
        result = self.checked_and_loaded(result, layout, largest=variables_by_dimension["draw"])

        metrics = ["attribution"]
        # SAGE shares out the loss over all classes, so some of them alone have none.
        n_classes = len(json.loads(result.attrs["classes"])[0] or ())
        if has_sage and ("label" not in result.coords or result["label"].size == n_classes):
            metrics.append("mse" if result.attrs["target_kind"] == "continuous" else "brier")
        return result.assign_coords(metric=metrics)

    def uses_target(self, result: xr.Dataset) -> bool:
        """Return whether the metric is a loss that SAGE shares out, which needs the target."""
        return names(result, "metric")[0] in _SAGE_IN_WORDS

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Return the mean absolute Shapley values or SAGE, for each set of the facet's points."""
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
        return intervals.deletions(self, results, masks_of_groups, clusters, combine)

    def relative_error(self, result: xr.Dataset) -> float | None:
        """Return the Shapley values' standard error as a fraction of their size, if known."""
        if not table.has_relative_error(self, result):
            return None
        _, of_all_features = table.relative_errors(result, self.scored_points(result), masks=[True])
        return float(of_all_features[0])

    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        """Name SAGE or the mean absolute attribution for an axis, in percent if relative."""
        [metric] = names(results[0], "metric")
        if metric in _SAGE_IN_WORDS:
            return as_percentage(f"{_SAGE_IN_WORDS[metric]} explained (SAGE)", is_relative)
        label = label_with_output("Mean absolute attribution", results, preposition="to")
        return as_percentage(label, is_relative)


def _has_sage(result: xr.Dataset) -> bool:
    """Return whether it holds SAGE. A run with no target has none, but may have such a column."""
    if "sage" not in result.variables or "absolute_attribution" not in result.variables:
        return False
    return set(result["absolute_attribution"].dims) - {"label"} == set(result["sage"].dims)
