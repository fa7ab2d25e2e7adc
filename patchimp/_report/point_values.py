"""The Shapley values of each point, as figures and shap take them."""

import json
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, require, unknown
from patchimp._report.contents import names
from patchimp._report.ensembles import ScoredPoints
from patchimp._report.facets import only_facet
from patchimp._report.kinds import kind_of
from patchimp._report.points import none_scored

Features: TypeAlias = int | list[int] | slice  # by number; a single one drops the feature axis


class PointValues:
    """The values at the points that count. A point has the mean of the models that scored it."""

    def __init__(self, result: xr.Dataset) -> None:
        """Find the scored points of a Shapley result of one metric, one target and one family."""
        self.result, self.features = result, names(result, "feature")
        # For each feature that has classes, their names.
        self.classes_by_feature: dict[str, list[str]] = json.loads(
            result.variables["feature_value"].attrs.get("classes", "{}")
        )
        pooled = ScoredPoints(result, kind_of(result).counted_points(result)).pooled()
        if pooled is None:
            raise none_scored()
        self._ensemble = pooled
        self.is_kept = np.zeros(result.sizes["point"], bool)  # a mask of the result's points
        self.is_kept[pooled.rows] = True

    @classmethod
    def of(
        cls, result: xr.Dataset, target: str | None, family: str | None, purpose: str
    ) -> "PointValues":
        """Read the Shapley values of a user's result, narrowed to one target and one family.

        ``purpose`` names what needs them, such as "A map", and begins the errors.
        """
        kind = kind_of(result)
        if not kind.has_points:
            raise PatchimpError(
                f"{purpose} needs Shapley values at points, and this is a map. Run "
                "importance(models, data, Shapley())."
            )
        if "attribution" not in names(kind.checked(result), "metric"):
            raise PatchimpError(
                f"{purpose} needs Shapley values, and this is a result of another method. Run "
                "importance(models, data, Shapley())."
            )
        narrowed = only_facet(result, "attribution", target, family, purpose).result
        if narrowed.sizes.get("label") == 1:
            narrowed = narrowed.squeeze("label")
        return cls(kind.at_points(narrowed))

    def feature_number(self, feature: object) -> int:
        """Return a feature's position in the result, or refuse an unknown name."""
        if str(feature) not in self.features:
            raise unknown("feature", str(feature), self.features)
        return self.features.index(str(feature))

    def mean(self, variable: str = "attribution", feature: Features = slice(None)) -> np.ndarray:
        """Return the models' mean of a variable at the scored points.

        The mean is (point[, feature][, class]). ``feature`` picks features by number, and a single
        number drops that axis.
        """
        of_models = self.result.variables[variable].isel(feature=feature, missing_dims="ignore")
        if "point" not in of_models.dims:
            of_models = of_models.set_dims({"point": len(self.is_kept), **of_models.sizes})
        of_models = of_models.transpose("model", "point", "feature", ..., missing_dims="ignore")
        return np.nan_to_num(self._ensemble.mean(of_models.values, axis=0)).astype(float)

    def feature_values(self, feature: Features = slice(None)) -> np.ndarray:
        """Return (point[, feature]) values; those of a feature with classes are class numbers."""
        chosen = self.result.variables["feature_value"].isel(feature=feature, point=self.is_kept)
        return chosen.transpose("point", ...).values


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
    data = points.feature_values()  # (point, feature)
    display_data = None  # unless there are classes to name
    categorical = [name for name in points.features if name in points.classes_by_feature]
    if categorical:
        display_data = data.astype(object)
        for name in categorical:
            column = points.feature_number(name)
            class_numbers = np.nan_to_num(data[:, column], nan=-1).astype(int)
            display_data[:, column] = np.array([*points.classes_by_feature[name], "missing"])[
                class_numbers
            ]
    return shap.Explanation(
        points.mean(),
        points.mean("mean_prediction"),
        data,
        display_data,
        feature_names=points.features,
        output_names=names(points.result, "label") if "label" in points.result.dims else None,
    )
