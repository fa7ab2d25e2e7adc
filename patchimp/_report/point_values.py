"""The Shapley values of each point, as figures and shap take them."""

import json
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, require, unknown
from patchimp._report.facets import only_facet
from patchimp._report.layouts import checked, holds_attribution
from patchimp._report.points import at_points, counted_points, none_scored, votes
from patchimp._report.selection import names


class PointValues:
    """Of a result narrowed by `at_points`. A point has the mean of the models that scored it."""

    def __init__(self, result: xr.Dataset) -> None:
        self.result, self.features = result, names(result, "feature")
        self.classes: dict[str, list[str]] = json.loads(
            result.variables["feature_value"].attrs.get("classes", "{}")
        )
        self.kept = counted_points(result) & (result.variables["weight"].values > 0)
        if not self.kept.any():
            raise none_scored()
        self._votes = xr.Variable(("model", "point"), votes(result)[:, self.kept])

    @classmethod
    def of(cls, result: Any, target: Any, family: Any, purpose: str) -> "PointValues":
        """From a user's result, which must come down to one target and one family."""
        if not holds_attribution(result := checked(result)):
            raise PatchimpError(
                f"{purpose} needs Shapley values, and this is a result of another method. Run "
                "importance(models, data, Shapley())."
            )
        result = only_facet(result, "attribution", target, family, purpose).result
        return cls(at_points(result.squeeze("label") if result.sizes.get("label") == 1 else result))

    def number(self, feature: Any) -> int:
        if str(feature) not in self.features:
            raise unknown("feature", str(feature), self.features)
        return self.features.index(str(feature))

    def mean(self, variable: str = "attribution", feature: Any = slice(None)) -> np.ndarray:
        """Shaped (point[, feature][, label])."""
        own = self.result.variables[variable].isel(feature=feature, missing_dims="ignore")
        if "point" in own.dims:
            own = own.isel(point=self.kept)
        mean = (own.fillna(0) * self._votes).sum("model", skipna=False)
        return mean.transpose("point", "feature", ..., missing_dims="ignore").values

    def feature_values(self, feature: Any = slice(None)) -> np.ndarray:
        """Shaped (point[, feature]); class numbers for those in `classes`."""
        own = self.result.variables["feature_value"].isel(feature=feature, point=self.kept)
        return own.transpose("point", ...).values


def to_explanation(
    result: xr.Dataset, *, target: str | None = None, family: str | None = None
) -> Any:
    """Shapley values as a ``shap.Explanation``, for shap's own figures. Needs shap.

    Parameters
    ----------
    result : xarray.Dataset
        Of `Shapley`. Each point gets the mean over the models that scored it; points of weight 0
        are left out.
    target, family : str, optional
        Needed if the result has several. `target` may name one of more than two classes, which
        otherwise make a last dimension.

    Returns
    -------
    shap.Explanation
        ``values`` are (point, feature) and ``base_values`` the mean prediction, in the model's own
        space. ``data`` holds the features' values, and ``display_data`` the names of classes.
    """
    points = PointValues.of(result, target, family, "An explanation")
    shap = require("shap", "shap", "to_explanation")
    data, shown = points.feature_values(), None
    if categorical := [name for name in points.features if name in points.classes]:
        shown = data.astype(object)
        for name in categorical:
            codes = np.nan_to_num(data[:, points.number(name)], nan=-1).astype(int)
            shown[:, points.number(name)] = np.array([*points.classes[name], "missing"])[codes]
    return shap.Explanation(
        points.mean(),
        points.mean("mean_prediction"),
        data,
        shown,
        feature_names=points.features,
        output_names=names(points.result, "label") if "label" in points.result.dims else None,
    )
