"""The kind of result that saves changed predictions, and ranks by the skill that they lose."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.strata import Within
from patchimp._report.contents import names, target_of
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.kind import Facet, Importances, Kind
from patchimp._report.kinds.skill_lost import intervals, table
from patchimp._report.kinds.skill_lost.saved_models import is_gain
from patchimp._report.layout import Layout, loaded
from patchimp._report.metric_words import metric_in_words

_LAYOUT = Layout(
    needed=("importance", "baseline", "greater_is_better"),
    variables_by_dimension={
        "metric": ("importance", "baseline"),
        "model": ("importance", "baseline", "knot_output", "knot_units"),
        "feature": ("importance", "prediction"),
        "draw": ("importance", "prediction", "donor", "draw_baseline_prediction"),
    },
    by_model_and_point=(
        "prediction",
        "baseline_prediction",
        "donor",
        "observed_transform",
        "draw_baseline_prediction",
    ),
)
_METRICS_WITH_UNITS = ("rmse", "mae", "rmse_transform")


class SkillLostKind(Kind):
    """It holds each model's predictions before and after each change, and the skill lost."""

    name = "skill lost"
    point_map = "harm"

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return the result with its usual dimensions and its scores loaded, or refuse it."""
        _LAYOUT.check(result)
        result = _LAYOUT.restored(result)
        is_lazy = bool(result.variables["importance"].chunks)
        return loaded(result, list(_LAYOUT.needed)) if is_lazy else result

    def of_target(self, result: xr.Dataset, number: int) -> xr.Dataset:
        """Return the part for one target, without the models none of whose rows has it."""
        result = super().of_target(result, number)
        has_target = ~np.isnan(result.variables["baseline"].values)  # (model,)
        if "observed" in result and "baseline_prediction" in result and not has_target.all():
            # A fold of one point or one class has no score of its own, but its points count.
            is_scored = result["baseline_prediction"].notnull() & result["observed"].notnull()
            has_target = is_scored.any([name for name in is_scored.dims if name != "model"]).values
        if has_target.all() or not has_target.any():
            return result
        return result.isel(model=has_target)

    def metric_across_transforms(self, metric: str) -> str:
        """Return the metric in the target's units, in which all transforms compare."""
        return metric.removesuffix("_transform")

    def uses_target(self, result: xr.Dataset) -> bool:
        return True

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Return the skill lost by each feature, for each of the facet's sets of points."""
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

    def ranking_figure(self, result: xr.Dataset) -> str:
        """Name the form of the bar figure, which differs for results of `Context`.

        It is "places" if each feature was swapped in each part of the patch, and "rings" if whole
        rings were.
        """
        crosses_features_with_places = "swapped" in result.coords and any(names(result, "swapped"))
        if crosses_features_with_places:
            return "places"
        return "rings" if "ring_from" in result.coords else "bar"

    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        """Write a label such as "Drop in concordance", in percent if ``is_relative``.

        An importance is a gain if it is measured over a baseline that has no features.
        """
        metric = metric_in_words(results)
        are_gains = {is_gain(result) for result in results}
        if len(are_gains) > 1:
            in_percent = ", % of each baseline" if is_relative else ""
            return f"Skill lost without a feature, or gained with it alone ({metric}{in_percent})"
        greater_is_better = bool(results[0]["greater_is_better"])
        change = "Rise" if greater_is_better == are_gains.pop() else "Drop"
        if is_relative:
            return f"{change} in {metric} (% of each target's baseline)"
        return f"{change} in {metric}"

    def measurement_unit(self, result: xr.Dataset) -> Hashable:
        """Return the target's name if the metric is in its units, and None if it has no units."""
        [metric] = names(result, "metric")
        has_units = result.attrs["target_kind"] == "continuous" and metric in _METRICS_WITH_UNITS
        return target_of(result) if has_units else None

    def percentage_base(self, table: pd.DataFrame) -> float:
        """Return the skill with nothing swapped, of which importances may be percentages."""
        return table["baseline"].iloc[0]
