"""What each kind of result must hold, and how it is put back in shape after it was narrowed."""

import json
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._folders.version import check_format
from patchimp._metrics.scale import ANY_SCALE, on_unlike_scales

_BYTES_TO_LOAD = 1 << 30
_OF_MODELS = (
    *("n_points", "n_alone", "n_in_sample", "route", "donor_distance"),
    *("transform", "clip_low", "clip_high"),
)
_SHARES = ("attribution", "attribution_se", "absolute_attribution", "sage")


class _Layout(NamedTuple):
    needed: tuple[str, ...]  # its main variable first
    along: dict[str, tuple[str, ...]]  # `.sel(model="cnn")` drops a dimension, which these need
    by_point: tuple[str, ...]  # those that are along both models and points


_SKILL_LOST = _Layout(
    ("importance", "baseline", "greater_is_better"),
    {
        "metric": ("importance", "baseline"),
        "model": ("importance", "baseline", "knot_output", "knot_units"),
        "feature": ("importance", "prediction"),
        "draw": ("importance", "prediction", "donor", "draw_baseline_prediction"),
    },
    (
        "prediction",
        "baseline_prediction",
        "donor",
        "observed_transform",
        "draw_baseline_prediction",
    ),
)
_ATTRIBUTION = _Layout(
    (
        "attribution",
        "absolute_attribution",
        "baseline_prediction",
        "mean_prediction",
        "weight",
        "donor",
        "feature_value",
    ),
    {
        "model": ("mean_prediction",),
        "feature": (*_SHARES, "feature_value"),
        "draw": ("absolute_attribution", "sage", "donor"),
    },
    (*_SHARES, "baseline_prediction", "donor"),
)
_GRIDS = ("edge_value", "edge_label", "first_level")
_EFFECTS = _Layout(
    ("local_effect", "feature_value", *_GRIDS, "baseline_prediction", "weight"),
    {"model": (), "feature": ("local_effect", "feature_value", *_GRIDS)},
    ("local_effect", "class_effect", "baseline_prediction"),
)
_LAYOUTS = {"shapley": _ATTRIBUTION, "effects": _EFFECTS}


def method_name(result: xr.Dataset) -> str:
    """Such as "permutation". Variables would not tell, as a user's column may have any name."""
    return json.loads(result.attrs.get("settings", "{}")).get("method", "")


def holds_attribution(result: xr.Dataset) -> bool:
    """Whether it is a result of `Shapley`."""
    return _LAYOUTS.get(method_name(result)) is _ATTRIBUTION


def holds_maps(value: Any) -> bool:
    """Whether it is, or was cut from, a Dataset of `map_attribution`."""
    return isinstance(value, xr.Dataset) and "dominant" in value and "point" not in value.coords


def holds_effects(result: xr.Dataset) -> bool:
    return _LAYOUTS.get(method_name(result)) is _EFFECTS


def explains_predictions(result: xr.Dataset) -> bool:
    """Whether it is about the predictions themselves, and not about their skill."""
    return method_name(result) in _LAYOUTS


def ensemble_weights(result: xr.Dataset) -> np.ndarray:
    """Each model's weight in a pool."""
    return np.broadcast_to(result.coords.get("ensemble_weight", 1.0), result.sizes["model"])


def checked(result: Any) -> xr.Dataset:
    """The result with its usual dimensions, however it was narrowed."""
    if holds_maps(result):
        raise PatchimpError("This is a map, not a result of importance. Draw it with plot_map.")
    is_dataset = isinstance(result, xr.Dataset)
    layout = _LAYOUTS.get(method_name(result) if is_dataset else "", _SKILL_LOST)
    main = layout.needed[0]
    if not is_dataset or not {main, "attribution"} & set(result.data_vars):
        raise PatchimpError(
            f"Expected a result of patchimp.importance, not a {type(result).__name__} without "
            f"its `{main}`. Open a saved one with patchimp.open_result."
        )
    needed = {*layout.needed, *layout.along, "n_points", "n_in_sample"}
    if "ranked_by" not in result.attrs or not needed <= set(result.variables):
        raise PatchimpError(
            "This result has lost attributes or variables, as happens in arithmetic or a mean. "
            "Pass it as patchimp.importance returned it, or narrowed with .sel()."
        )
    if not result.variables[main].size or not result.sizes.get("point", 1):
        raise PatchimpError("This result is empty. Widen the selection that narrowed it.")
    check_format(result.attrs.get("patchimp_format"), "This result")
    if layout is _ATTRIBUTION:
        return _with_metrics(_scales_apart(_in_shape(_loaded(result), layout)))
    if layout is _EFFECTS:
        return _scales_apart(_in_shape(_loaded(result), layout)).assign_coords(metric=["effect"])
    result = _in_shape(result, layout)
    if result.variables[main].chunks:  # together, so that a lazy run's models run once
        return result.assign(result[list(layout.needed)].reset_coords(drop=True).compute())
    return result


def _in_shape(result: xr.Dataset, layout: _Layout) -> xr.Dataset:
    result = _unbroadcast(result, layout)
    for dimension, variables in layout.along.items():
        if dimension not in result.dims:
            variables += (*_OF_MODELS, *layout.by_point) * (dimension == "model")
            along = [name for name in variables if _holds(result, name)]
            result = result.assign(result[along].expand_dims(dimension))
    return result


def _holds(result: xr.Dataset, name: str) -> bool:
    """A run with no target has no SAGE, and an ecologist's column may then take its name."""
    if name == "sage" and name in result.variables:
        return set(result["absolute_attribution"].dims) - {"label"} == set(result[name].dims)
    return name in result.variables


def _unbroadcast(result: xr.Dataset, layout: _Layout) -> xr.Dataset:
    """Undo what `where` does to the variables that have no points. Masked points stay masked."""
    dimensions = set(result.variables[layout.needed[0]].dims)
    of_points = result.variables["weight"].dims if "weight" in result.variables else ("point",)
    if of_points != ("point",) or not dimensions <= {*layout.along, "target", "label", "point"}:
        raise PatchimpError(
            "This result is down to one point, or was averaged over points, or masked by more than "
            "its points. Choose several points with .isel(point=...), .where(...) on a column, or "
            "`by`; and models, features or targets with .sel()."
        )
    if "point" not in result.variables["n_points"].dims:
        return result
    kept = (result.variables["n_points"] > 0).isel(model=0, missing_dims="ignore").values
    if not kept.any():
        raise PatchimpError("This result is empty. Widen the selection that narrowed it.")
    spread = [name for name in (*layout.along["model"], *_OF_MODELS) if name in result]
    spread += _GRIDS * (layout is _EFFECTS)
    return result.assign({n: result.variables[n].isel(point=kept.argmax()) for n in spread})


def _loaded(result: xr.Dataset) -> xr.Dataset:
    """In one pass, so that a lazy run's models run once. Very many terms stay on disk."""
    lazy = [name for name, variable in result.data_vars.items() if variable.chunks]
    if sum(result[name].nbytes for name in lazy) > _BYTES_TO_LOAD:
        lazy = [name for name in lazy if "draw" not in result[name].dims and name != "local_effect"]
    return result.assign(result[lazy].reset_coords(drop=True).compute()) if lazy else result


def _scales_apart(result: xr.Dataset) -> xr.Dataset:
    """Shares of a logarithm and of the target itself have no mean, so they make families."""
    scales = result.variables["transform"].values.tolist()
    families = np.broadcast_to(result.coords.get("family", ""), len(scales)).tolist()
    pairs = list(zip(families, scales, strict=True))
    words = [(family, "no transform" if scale == "none" else scale) for family, scale in pairs]
    for pair in {pair for pair in pairs if pair[1] in ANY_SCALE}:
        numbers = [number for number, own in enumerate(pairs) if own == pair]
        outputs = result.variables["baseline_prediction"].transpose("model", "point", ...).values
        if on_unlike_scales(outputs[numbers], ensemble_weights(result)[numbers]):
            for number in numbers:
                words[number] = pair[0], str(result.variables["model"].values[number])
    if len(set(words)) == len(set(families)):
        return result
    return result.assign_coords(family=("model", [", ".join(filter(None, w)) for w in words]))


def _with_metrics(result: xr.Dataset) -> xr.Dataset:
    """SAGE shares out the loss over all classes, so some of them alone have none."""
    classes = json.loads(result.attrs["classes"])
    has_all = "label" not in result.coords or result["label"].size == len(classes[0])
    loss = "mse" if result.attrs["target_kind"] == "continuous" else "brier"
    return result.assign_coords(
        metric=["attribution", *[loss] * (_holds(result, "sage") and has_all)]
    )
