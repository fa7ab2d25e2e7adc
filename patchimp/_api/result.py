"""Label the outcome of a run as a plain Dataset. docs/results.md describes it."""

import json
from collections.abc import Hashable
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import OWN_NAME, as_series, coordinates, table_columns
from patchimp._core.lazy import is_lazy
from patchimp._core.names import SafeNames
from patchimp._core.version import FORMAT
from patchimp._engine import Outcome
from patchimp._planning.plan import Plan
from patchimp._swaps import Context, Donors

_KNOTS = 4097
# Names that only some results use, and that a user's column may not take in any.
_RESERVED = (
    *("x", "y", "spatial_ref", "target", "label", "prediction", "donor", "donor_distance"),
    *("knot", "knot_output", "knot_units", "observed_transform"),
    *("cells", "place", "swapped", "ring_from", "ring_to"),
)


def cube_sizes(plan: Plan) -> dict[str, int]:
    """The dimensions of ``prediction``."""
    job = plan.job
    sizes = {"model": len(job.entries), "feature": job.features, "draw": job.draws}
    sizes["point"] = len(job.points)
    if plan.targets.kind == "multiclass":
        return sizes | {"label": job.outputs}
    return sizes | {"target": job.outputs} if job.outputs > 1 else sizes


def settings(plan: Plan) -> dict[str, Any]:
    """What was asked for, as plain values."""
    channels = {row.name: sorted(row.channels) for row in plan.replacements}
    if isinstance(plan.method, Context) and not plan.method.per_feature:
        channels = {"": sorted(set().union(*channels.values()))}
    asked = {"target": plan.targets.names, "features": [row.name for row in plan.replacements]}
    if plan.families:
        asked["families"] = list(plan.families)
    return plan.method.settings() | asked | {"channels": channels}


def labelled(plan: Plan, baseline: Outcome, swapped: Outcome) -> xr.Dataset:
    job, points = plan.job, plan.job.points
    output = tuple(cube_sizes(plan))[4:]
    target = ("target",) if "target" in output else ()

    def variable(dimensions: tuple[str, ...], last: tuple[str, ...], values: Any) -> Any:
        return (*dimensions, *last), values if last else values[..., 0]

    skill, base = (np.moveaxis(outcome.skill, 3, 0) for outcome in (swapped, baseline))
    lost = np.stack(
        [metric.lost(base[n], skill[n]) for n, metric in enumerate(plan.targets.metrics)]
    )
    variables = {
        "importance": variable(("metric", "model", "feature", "draw"), target, lost),
        "baseline": variable(("metric", "model"), target, base[:, :, 0, 0]),
        "baseline_prediction": variable(("model", "point"), output, baseline.prediction[:, 0, 0]),
        "observed": variable(("point",), target, plan.targets.observed[points]),
        "weight": ("point", plan.targets.weights[points]),
        **{name: ("model", values) for name, values in _of_models(plan).items()},
        **_donors(plan),
    }
    if swapped.prediction is not None:
        variables["prediction"] = variable(tuple(cube_sizes(plan))[:4], output, swapped.prediction)
    if any(entry.runner.scale.name == "custom" for entry in job.entries):
        observed, knots, units = _custom_scales(plan, baseline, swapped)
        variables["observed_transform"] = variable(("model", "point"), target, observed)
        variables["knot_output"] = variable(("model", "knot"), target, knots)
        variables["knot_units"] = variable(("model", "knot"), target, units)
    coords = _coordinates(plan, output)
    variables |= _point_columns(plan, {*variables, *coords})
    return xr.Dataset(variables, coords, _attributes(plan))


def _text(values: Any) -> np.ndarray:
    return np.array([str(value) for value in values], object)


def _of_models(plan: Plan) -> dict[str, np.ndarray]:
    entries = plan.job.entries
    cohorts = [plan.job.cohorts[entry.cohort] for entry in entries]
    alone = [Donors(cohort.rows, cohort.donors).n_alone for cohort in cohorts]
    scales = [entry.runner.scale for entry in entries]
    low, high = np.array([scale.clip or (-np.inf, np.inf) for scale in scales], float).T
    return {
        "n_points": np.array([len(cohort.rows) for cohort in cohorts]),
        "n_alone": np.array(alone) * (not plan.method.fills_with_mean),
        "n_in_sample": np.array(plan.n_in_sample),
        "route": _text(entry.runner.route for entry in entries),
        "transform": _text(scale.name or "none" for scale in scales),
        "clip_low": low,
        "clip_high": high,
    }


def _donors(plan: Plan) -> dict[str, Any]:
    if plan.method.fills_with_mean:
        return {}
    job, xy = plan.job, coordinates(plan.store)
    donor = np.empty((len(job.entries), job.draws, len(job.points)), np.int64)
    distance = np.full(len(job.entries), np.nan)
    for number, cohort in enumerate(job.cohorts):
        ring = job.ring_positions(number)
        donor[list(cohort.models)] = np.where(ring < 0, -1, job.labels[cohort.donors[:, ring]])
        if xy is not None:
            steps = np.linalg.norm(xy[cohort.donors] - xy[cohort.rows], axis=-1)
            steps = steps[(cohort.donors != cohort.rows) & np.isfinite(steps)]
            distance[list(cohort.models)] = np.median(steps) if steps.size else np.nan
    variables: dict[str, Any] = {"donor": (("model", "draw", "point"), donor)}
    return variables if xy is None else variables | {"donor_distance": ("model", distance)}


def _custom_scales(plan: Plan, baseline: Outcome, swapped: Outcome) -> tuple[Any, Any, Any]:
    """A pair of functions cannot be saved as data, so what reports need of it is tabulated."""
    scales = [entry.runner.scale for entry in plan.job.entries]
    extremes = np.concatenate([baseline.extremes, swapped.extremes], axis=1).astype(float)
    low, high = extremes.min(axis=1, keepdims=True), extremes.max(axis=1, keepdims=True)
    knots = low + (high - low) * np.linspace(0, 1, _KNOTS)[:, None]
    units = [
        own.rechunk(-1).map_blocks(scale.inverse, meta=np.empty((0, 0)))
        if is_lazy(own)
        else scale.inverse(own)
        for scale, own in zip(scales, knots, strict=True)
    ]
    observed = [scale.forward(plan.targets.observed[plan.job.points]) for scale in scales]
    return np.stack(observed), knots, np.stack(units)


def _coordinates(plan: Plan, output: tuple[str, ...]) -> dict[str, Any]:
    job, rows = plan.job, plan.replacements
    greater = [metric.greater_is_better for metric in plan.targets.metrics]
    coords: dict[str, Any] = {
        "metric": _text(metric.name for metric in plan.targets.metrics),
        "model": _text(entry.runner.name for entry in job.entries),
        "feature": _text(row.name for row in rows),
        "draw": np.arange(job.draws),
        "point": job.labels[job.points],
        "store_row": ("point", job.points),
        "greater_is_better": ("metric", np.array(greater, np.int8)),
    }
    if plan.families:
        coords["family"] = ("model", _text(plan.families))
    if "target" in output:
        coords["target"] = _text(plan.targets.names)
    if "label" in output:
        labels = plan.targets.classes[0]
        coords["label"] = _text(labels) if isinstance(labels[0], str) else np.array(labels)
    if (xy := coordinates(plan.store)) is not None:
        coords |= {"x": ("point", xy[job.points, 0]), "y": ("point", xy[job.points, 1])}
    if (crs := plan.store.variables.get("spatial_ref")) is not None:
        coords["spatial_ref"] = ((), 0, dict(crs.attrs))
    if isinstance(plan.method, Context):
        coords["cells"] = ("feature", [row.cells for row in rows])
        coords["place"] = ("feature", _text(row.place for row in rows))
        coords["swapped"] = ("feature", _text(row.feature for row in rows))
        if plan.method.by == "ring":
            coords["ring_from"] = ("feature", [min(row.rings or ()) for row in rows])
            coords["ring_to"] = ("feature", [max(row.rings or ()) for row in rows])
    return coords


def _point_columns(plan: Plan, taken: set[Hashable]) -> dict[str, xr.Variable]:
    columns, names = {}, SafeNames({*taken, "prediction"})
    for name, key in table_columns(plan.store).items():
        saved = names.new(f"{name}_" if name in _RESERVED else name)
        values = _savable_values(plan.store.variables[key], plan.job.points)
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


def _attributes(plan: Plan) -> dict[str, Any]:
    return {
        "method": plan.method.describe(plan.targets.ranked_by),
        "ranked_by": plan.targets.ranked_by,
        "target_kind": plan.targets.kind,
        "targets": json.dumps(plan.targets.names),
        "classes": json.dumps(plan.targets.classes, default=str),
        "store_points": plan.store.sizes["point"],
        "settings": json.dumps(settings(plan)),
        "patchimp_format": FORMAT,
        "versions": _versions(),
    }


@cache
def _versions() -> str:
    import dask

    found = {module.__name__: module.__version__ for module in (np, pd, xr, dask)}
    return json.dumps({"patchimp": version("patchimp"), **found})
