"""What the kinds share that describe the predictions themselves, and not their skill."""

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from patchimp._core.errors import unknown, warn
from patchimp._metrics.scale import ANY_SCALE, on_unlike_scales
from patchimp._report.contents import ensemble_weights, names, output_of, target_of
from patchimp._report.kinds.kind import Kind
from patchimp._report.layout import Layout, loaded

_MOST_BYTES_LOADED = 1 << 30


class ExplanationKind(Kind):
    """Its numbers are in the units of the models' outputs, and are given for each class."""

    identifying_variable = "feature_value"

    def checked_and_loaded(
        self, result: xr.Dataset, layout: Layout, largest: Sequence[str]
    ) -> xr.Dataset:
        """Check a result against its layout, load it, and restore any dimension that it lost.

        If it is very large, the variables named in ``largest`` stay on disk.
        """
        layout.check(result)
        lazy_names = [str(name) for name, variable in result.data_vars.items() if variable.chunks]
        if sum(result[name].nbytes for name in lazy_names) > _MOST_BYTES_LOADED:
            lazy_names = [name for name in lazy_names if name not in largest]
        return _with_scales_apart(layout.restored(loaded(result, lazy_names)))

    def of_class(self, result: xr.Dataset, name: str) -> xr.Dataset | None:
        """Return the result for one class; None if it has no classes, or ``name`` is a target."""
        if "label" not in result.coords or name in json.loads(result.attrs["targets"]):
            return None
        classes = names(result, "label")
        if name not in classes:
            raise unknown("class", name, classes)
        return self.checked(result.isel(label=classes.index(name), missing_dims="ignore"))

    def metric_across_transforms(self, metric: str) -> None:
        """Return None, as values on the scales of different transforms do not compare."""

    def measurement_unit(self, result: xr.Dataset) -> Hashable:
        """Return the target and the transform, which together fix the importances' units."""
        return target_of(result), names(result, "transform")[0]


def label_with_output(measure: str, results: Sequence[xr.Dataset], preposition: str) -> str:
    """Write an axis label such as "SD of the effect on predicted clay".

    It is the ``measure`` alone if the results explain different outputs.
    """
    outputs = {output_of(result) for result in results}
    return f"{measure} {preposition} {outputs.pop()}" if len(outputs) == 1 else measure


def as_percentage(label: str, is_relative: bool) -> str:
    """Add to an axis label that its numbers are percentages, if they are."""
    return f"{label}, % of each total" if is_relative else label


def warn_if_all_zero(result: xr.Dataset, importances: np.ndarray) -> None:
    """Warn of a ranking of several features in which none has any importance."""
    if result.sizes["feature"] > 1 and not np.nan_to_num(importances).any():
        warn("Every importance is 0, because the predictions do not change with these features.")


def _with_scales_apart(result: xr.Dataset) -> xr.Dataset:
    """Split each family of models by the scale of their outputs, so that no mean mixes scales.

    A scale is a transform. Where that does not fix the units, as for a custom one, and the outputs
    differ widely in spread, each model becomes a family of its own.
    """
    transform_of_model = names(result, "transform")
    family_of_model = np.broadcast_to(
        result.coords.get("family", ""), len(transform_of_model)
    ).tolist()
    scale_of_model = [
        "no transform" if transform == "none" else transform for transform in transform_of_model
    ]
    of_unknown_units = defaultdict(list)  # models, by their family and transform
    for model, (family, transform) in enumerate(
        zip(family_of_model, transform_of_model, strict=True)
    ):
        if transform in ANY_SCALE:
            of_unknown_units[family, transform].append(model)
    for models in of_unknown_units.values():
        outputs = result.variables["baseline_prediction"].transpose("model", "point", ...).values
        if on_unlike_scales(outputs[models], ensemble_weights(result)[models]):
            for model in models:
                scale_of_model[model] = names(result, "model")[model]
    split_families = list(zip(family_of_model, scale_of_model, strict=True))
    if len(set(split_families)) == len(set(family_of_model)):
        return result
    family_names = [f"{family}, {scale}" if family else scale for family, scale in split_families]
    return result.assign_coords(family=("model", family_names))
