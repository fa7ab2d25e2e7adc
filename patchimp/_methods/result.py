"""Label the outcome of a run as a plain Dataset. docs/results.md describes it."""

import json
from collections.abc import Iterable, Sequence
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
from patchimp._methods.question import Question, Reduced
from patchimp._methods.study import Study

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
    """Join the question's variables with all that any result says of its models and points.

    ``donors`` holds the donors of each model's scored rows, and ``routes`` its route's name.
    """
    study, targets = question.study, question.targets
    observed = targets.observed[study.points]
    if not question.by_target:
        observed = observed[:, 0]
    finished = question.finish(reduced)
    variables = {
        **finished,
        "observed": (("point", *question.by_target), observed),
        "weight": ("point", targets.weights[study.points]),
        **_model_variables(study, donors, routes),
        **_donor_variables(study, donors),
    }
    coords = _usual_coordinates(question) | question.coordinates()

    taken_names = {*variables, *coords, *question.variables()}
    for variable in finished.values():
        taken_names.update(map(str, variable.dims))
    columns = _point_columns(study, taken_names)
    attrs = run_attributes(question) | {"kind": question.result_kind}
    return xr.Dataset(variables | columns, coords, attrs)


def text(labels: Iterable[object]) -> np.ndarray:
    """Return labels as an array of text that every file format can hold."""
    return np.array([str(label) for label in labels], object)


def _model_variables(
    study: Study, donors: Sequence[Donors], routes: Sequence[str]
) -> dict[str, tuple[str, np.ndarray]]:
    """Return the variables that hold one fact about each model."""
    scales = [bound.scale for bound in study.models]
    clip_low, clip_high = np.array([scale.clip or (-np.inf, np.inf) for scale in scales], float).T
    facts = {
        "n_points": np.array([len(bound.rows) for bound in study.models]),
        "n_alone": np.array([donors_of_model.n_alone for donors_of_model in donors]),
        "n_in_sample": np.array(study.n_in_sample),
        "route": text(routes),
        "transform": text(scale.name or "none" for scale in scales),
        "clip_low": clip_low,
        "clip_high": clip_high,
    }
    return {name: ("model", by_model) for name, by_model in facts.items()}


def _donor_variables(study: Study, donors: Sequence[Donors]) -> dict[str, Any]:
    """Return each point's donor's label, and each model's median distance to its donors.

    ``donors`` has an entry for each model. The label is -1 where a model does not score a point.
    """
    draws = len(donors[0].donors)
    if not draws:
        return {}
    labels, xy = study.labels, coordinates(study.store)
    position_in_result = np.zeros(len(labels), np.intp)
    position_in_result[study.points] = np.arange(len(study.points))
    donor_labels = np.full((len(donors), draws, len(study.points)), -1, np.int64)
    for model, (rows, donor_rows) in enumerate(donors):
        donor_labels[model][:, position_in_result[rows]] = labels[donor_rows]

    variables: dict[str, Any] = {"donor": (("model", "draw", "point"), donor_labels)}
    if xy is not None:
        distances = [_median_distance(donors_of_model, xy) for donors_of_model in donors]
        variables["donor_distance"] = ("model", np.array(distances))
    return variables


def _median_distance(donors: Donors, xy: np.ndarray) -> float:
    """Return how far rows lie from their donors, given the (row, 2) coordinates of the store."""
    distances = np.linalg.norm(xy[donors.donors] - xy[donors.rows], axis=-1)
    distances = distances[(donors.donors != donors.rows) & np.isfinite(distances)]
    return np.median(distances) if distances.size else np.nan


def shared_coordinates(question: Question) -> dict[str, Any]:
    """Return the coordinates of the features and the outputs, which a map has too."""
    coords: dict[str, Any] = {"feature": text(question.names)}
    if question.by_target:
        coords["target"] = text(question.targets.names)
    if "label" in question.by_output:
        classes = question.targets.classes[0]
        coords["label"] = text(classes) if isinstance(classes[0], str) else np.array(classes)
    return coords


def _usual_coordinates(question: Question) -> dict[str, Any]:
    """Return the coordinates that every result at points has."""
    study, points = question.study, question.study.points
    coords: dict[str, Any] = {
        "model": text(bound.name for bound in study.models),
        **shared_coordinates(question),
        "draw": np.arange(question.draws),
        "point": study.labels[points],
        "store_row": ("point", points),
    }
    if study.families:
        coords["family"] = ("model", text(study.families))
    if study.ensemble_weights:
        coords["ensemble_weight"] = ("model", study.ensemble_weights)
    xy = coordinates(study.store)
    if xy is not None:
        coords["x"] = ("point", xy[points, 0])
        coords["y"] = ("point", xy[points, 1])
    if "spatial_ref" in study.store.variables:
        coords["spatial_ref"] = ((), 0, dict(study.store.variables["spatial_ref"].attrs))
    return coords


def _point_columns(study: Study, taken_names: set[str]) -> dict[str, xr.Variable]:
    """Copy the store's columns for the scored points, under names that are free and can be saved.

    A column that had to be renamed keeps the user's name in an attribute.
    """
    safe_names = SafeNames(taken_names)
    columns = {}
    for column_name, name_in_store in table_columns(study.store).items():
        saved_name = safe_names.new(f"{column_name}_" if column_name in _RESERVED else column_name)
        values = _savable_values(study.store.variables[name_in_store], study.points)
        attrs = {} if saved_name == column_name else {OWN_NAME: column_name}
        columns[saved_name] = xr.Variable(("point",), values, attrs, fastpath=True)
    return columns


def _savable_values(column: xr.Variable, points: np.ndarray) -> np.ndarray:
    """Return a column's values at some points as numbers, dates or text, which netCDF can hold."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "bifM":
        return column.values[points]
    at_points = as_series(column).iloc[points]
    if isinstance(at_points.dtype, pd.CategoricalDtype):
        at_points = at_points.astype(object)
    if at_points.dtype == object:
        at_points = at_points.convert_dtypes()
    if pd.api.types.is_numeric_dtype(at_points):
        return at_points.to_numpy(float, na_value=np.nan)
    return at_points.astype(object).where(at_points.notna(), "").astype(str).to_numpy(object)


def run_attributes(question: Question) -> dict[str, Any]:
    """Return the attributes that say how a result or a map was made."""
    return {
        "method": question.method.describe(None),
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
    """Return the versions of patchimp and its main dependencies, as JSON."""
    import dask

    dependencies = {module.__name__: module.__version__ for module in (np, pd, xr, dask)}
    return json.dumps({"patchimp": version("patchimp"), **dependencies})
