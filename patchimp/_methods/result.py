"""Label the outcome of a run as a plain Dataset. docs/results.md describes it."""

import json
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import OWN_NAME, as_series, coordinates, table_columns
from patchimp._core.names import SafeNames
from patchimp._folders.version import FORMAT
from patchimp._methods.donors import Donors
from patchimp._methods.question import Question, Reduced, Study

# Names that only some results use, and that a user's column may not take in any.
_RESERVED = (
    *("x", "y", "spatial_ref", "target", "label", "prediction", "donor", "donor_distance"),
    *("knot", "knot_output", "knot_units", "observed_transform"),
    "class_effect",
    *("draw_baseline", "draw_baseline_prediction"),
    *("metric", "importance", "baseline"),
    *("cells", "place", "swapped", "ring_from", "ring_to"),
)


def labelled(
    question: Question, reduced: Reduced, donors: Sequence[Donors], routes: Sequence[str]
) -> xr.Dataset:
    """The question's variables, with all that any result says of its models and points."""
    study, targets = question.study, question.targets
    observed = targets.observed[study.points]
    finished = question.finish(reduced)
    variables = {
        **finished,
        "observed": (
            ("point", *question.by_target),
            observed if question.by_target else observed[:, 0],
        ),
        "weight": ("point", targets.weights[study.points]),
        **{name: ("model", own) for name, own in _of_models(study, donors, routes).items()},
        **_donors(study, donors),
    }
    coords = _coordinates(question) | question.coordinates()
    on_disk = question.variables().keys() - reduced.keys()
    dims = (str(dim) for own in finished.values() for dim in own.dims)
    columns = _point_columns(study, {*variables, *coords, *on_disk, *dims})
    attrs = run_attributes(question) | {"kind": question.result_kind}
    return xr.Dataset(variables | columns, coords, attrs)


def text(values: Any) -> np.ndarray:
    """Labels as every file format holds them."""
    return np.array([str(value) for value in values], object)


def _of_models(study: Study, donors: Sequence[Donors], routes: Sequence[str]) -> dict[str, Any]:
    scales = [runner.scale for runner in study.runners]
    low, high = np.array([scale.clip or (-np.inf, np.inf) for scale in scales], float).T
    return {
        "n_points": np.array([len(runner.rows) for runner in study.runners]),
        "n_alone": np.array([own.n_alone for own in donors]),
        "n_in_sample": np.array(study.n_in_sample),
        "route": text(routes),
        "transform": text(scale.name or "none" for scale in scales),
        "clip_low": low,
        "clip_high": high,
    }


def _donors(study: Study, of_models: Sequence[Donors]) -> dict[str, Any]:
    if not (draws := len(of_models[0].donors)):
        return {}
    labels, xy = study.store.variables["point"].values, coordinates(study.store)
    donor = np.full((len(of_models), draws, len(study.points)), -1, np.int64)
    distance = np.full(len(of_models), np.nan)
    place = np.zeros(len(labels), np.intp)
    place[study.points] = np.arange(len(study.points))
    for model, (rows, donors) in enumerate(of_models):
        donor[model][:, place[rows]] = labels[donors]
        if xy is not None:
            steps = np.linalg.norm(xy[donors] - xy[rows], axis=-1)
            steps = steps[(donors != rows) & np.isfinite(steps)]
            distance[model] = np.median(steps) if steps.size else np.nan
    variables: dict[str, Any] = {"donor": (("model", "draw", "point"), donor)}
    return variables if xy is None else variables | {"donor_distance": ("model", distance)}


def shared_coordinates(question: Question) -> dict[str, Any]:
    """The features and the outputs, which a map has too."""
    coords: dict[str, Any] = {"feature": text(question.names)}
    if question.by_target:
        coords["target"] = text(question.targets.names)
    if "label" in question.by_output:
        labels = question.targets.classes[0]
        coords["label"] = text(labels) if isinstance(labels[0], str) else np.array(labels)
    return coords


def _coordinates(question: Question) -> dict[str, Any]:
    study, points = question.study, question.study.points
    coords: dict[str, Any] = {
        "model": text(runner.name for runner in study.runners),
        **shared_coordinates(question),
        "draw": np.arange(question.draws),
        "point": study.store.variables["point"].values[points],
        "store_row": ("point", points),
    }
    if study.families:
        coords["family"] = ("model", text(study.families))
    if study.ensemble_weights:
        coords["ensemble_weight"] = ("model", study.ensemble_weights)
    if (xy := coordinates(study.store)) is not None:
        coords |= {"x": ("point", xy[points, 0]), "y": ("point", xy[points, 1])}
    if (crs := study.store.variables.get("spatial_ref")) is not None:
        coords["spatial_ref"] = ((), 0, dict(crs.attrs))
    return coords


def _point_columns(study: Study, taken: set[str]) -> dict[str, xr.Variable]:
    columns, names = {}, SafeNames(taken)
    for name, key in table_columns(study.store).items():
        saved = names.new(f"{name}_" if name in _RESERVED else name)
        values = _savable_values(study.store.variables[key], study.points)
        attrs = {} if saved == name else {OWN_NAME: name}
        columns[saved] = xr.Variable(("point",), values, attrs, fastpath=True)
    return columns


def _savable_values(variable: xr.Variable, points: np.ndarray) -> np.ndarray:
    if isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "bifM":
        return variable.values[points]
    values = as_series(variable).iloc[points]
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    values = values.convert_dtypes() if values.dtype == object else values
    if pd.api.types.is_numeric_dtype(values):
        return values.to_numpy(float, na_value=np.nan)
    return values.astype(object).where(values.notna(), "").astype(str).to_numpy(object)


def run_attributes(question: Question) -> dict[str, Any]:
    return {
        "method": question.method.describe(question.ranked_by),
        "ranked_by": question.ranked_by,
        "target_kind": question.targets.kind,
        "targets": json.dumps(question.targets.names),
        "classes": json.dumps(question.targets.classes, default=str),
        "store_points": question.study.store.sizes["point"],
        "settings": json.dumps(question.settings()),
        "patchimp_format": FORMAT,
        "versions": _versions(),
    }


@cache
def _versions() -> str:
    import dask

    found = {module.__name__: module.__version__ for module in (np, pd, xr, dask)}
    return json.dumps({"patchimp": version("patchimp"), **found})
