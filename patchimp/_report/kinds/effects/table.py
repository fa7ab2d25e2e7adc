"""Make the curves of an `Effects` result again from its points, and rank them by their spread."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from patchimp._methods.effects.curve import Curve, Form, without_missing
from patchimp._report.contents import by_feature, settings_of
from patchimp._report.ensembles import Ensemble, ScoredPoints, sample_sd, weighted_mean
from patchimp._report.kinds.explanation import warn_if_all_zero
from patchimp._report.kinds.kind import Columns, Facet, Importances
from patchimp._report.points import none_scored


@dataclass(frozen=True)
class LocalEffects:
    """What each model does to one feature at each point."""

    edges: np.ndarray
    class_names: list[str]  # if it has classes
    feature_values: np.ndarray  # (point,)
    form: Form
    point_effects: np.ndarray  # (model, 1 or edge, point, output)

    def curve(self, ensemble: Ensemble) -> Curve:
        """Return one feature's curve for an ensemble's mean prediction, over its points.

        ``self.point_effects`` are (model, 1 or edge, point, output), and
        ``self.form`` says whether they are steps across a bin or values at every edge.
        """
        weights, point_effects = (
            np.zeros(len(self.feature_values)),
            np.zeros_like(self.point_effects[0]),
        )
        weights[ensemble.rows] = ensemble.weights
        point_effects[:, ensemble.rows] = ensemble.mean(self.point_effects, axis=1)
        return Curve(self.edges, self.form, self.feature_values, weights, point_effects)


def is_partial(result: xr.Dataset) -> bool:
    """Return whether a result of `Effects` holds partial dependence."""
    return settings_of(result).get("kind") == "partial"


def each_feature(result: xr.Dataset) -> Iterator[LocalEffects]:
    """Yield the local effects of a result that has been narrowed to one target."""
    if is_partial(result):
        return _each_partial_dependence(result)
    return _each_accumulated_effect(result)


def _each_accumulated_effect(result: xr.Dataset) -> Iterator[LocalEffects]:
    """Yield each feature's local effects from a result of accumulated local effects.

    A feature of numbers has each (model, point) change across the point's bin, and a
    ``first_level`` of -1. One of classes has a change for each class, from that level on.
    """
    for feature, changes_across_bins in enumerate(by_feature(result, "local_effect")):
        edges, labels, values = _edges_and_values(result, feature)
        first_level = int(_of_feature(result, "first_level", feature))
        if first_level < 0:
            yield LocalEffects(
                edges, [], values, Form.STEPS, _with_output_axis(changes_across_bins[:, None])
            )
            continue
        levels = slice(first_level, first_level + len(edges))
        in_classes = result.variables["class_effect"].isel(level=levels)
        # (model, class, point, output)
        changes = _with_output_axis(in_classes.transpose("model", "level", "point", ...).values)
        yield LocalEffects(edges, labels, values, Form.AT_EDGES, without_missing(changes, values))


def _each_partial_dependence(result: xr.Dataset) -> Iterator[LocalEffects]:
    """Yield each feature's predictions at every edge, from a result of partial dependence."""
    edges_first = result[["edge_prediction"]].transpose("edge", ...)
    for feature, by_point in enumerate(by_feature(edges_first, "edge_prediction")):
        edges, labels, values = _edges_and_values(result, feature)
        by_edge = by_point.swapaxes(1, 2)[:, : len(edges)]  # (model, edge, point[, class])
        class_labels = labels if any(labels) else []
        yield LocalEffects(edges, class_labels, values, Form.AT_EDGES, _with_output_axis(by_edge))


def _edges_and_values(result: xr.Dataset, feature: int) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Return a feature's edges, the name of the class at each, if any, and its (point,) values."""
    edges = _of_feature(result, "edge_value", feature)
    edges = edges[~np.isnan(edges)]
    labels = _of_feature(result, "edge_label", feature)[: len(edges)]
    return edges, [str(label) for label in labels], _of_feature(result, "feature_value", feature)


def _of_feature(result: xr.Dataset, variable: str, feature: int) -> np.ndarray:
    """Return a variable's values for the feature with this number."""
    return result.variables[variable].isel(feature=feature).values


def _with_output_axis(effects: np.ndarray) -> np.ndarray:
    """Give (model, 1 or edge, point[, class]) effects their last axis, if they lack it."""
    return effects if effects.ndim == 4 else effects[..., None]


def importances(facet: Facet, combine: str) -> list[Importances]:
    """Return the SD of each feature's curve, for each of the facet's sets of points."""
    result, masks, points = facet.result, facet.point_masks, ScoredPoints(facet.result)
    single_models_by_mask = [points.single_models(mask) for mask in masks]
    ensembles_by_mask = [points.ensembles(mask, combine) for mask in masks]
    if not any(single_models_by_mask):
        raise none_scored()

    n_models, n_features = result.sizes["model"], result.sizes["feature"]
    model_importances = np.full((len(masks), n_models, n_features), np.nan)
    family_importances = np.full((len(masks), n_features), np.nan)
    for feature, effects in enumerate(each_feature(result)):
        for mask_number, ensembles in enumerate(ensembles_by_mask):
            single_models = single_models_by_mask[mask_number]
            for model, single_model in single_models.items():
                model_importances[mask_number, model, feature] = effects.curve(single_model).spread
            if len(single_models) == 1:
                (only_model,) = single_models
                family_importances[mask_number, feature] = model_importances[
                    mask_number, only_model, feature
                ]
            elif ensembles:
                curve_sds = np.array([effects.curve(ensemble).spread for ensemble in ensembles])
                ensemble_weights = [ensemble.weight_in_mean for ensemble in ensembles]
                family_importances[mask_number, feature] = weighted_mean(
                    curve_sds, ensemble_weights
                )
    warn_if_all_zero(result, family_importances)
    return [
        _summarised(facet, mask, model_importances[mask_number], family_importances[mask_number])
        for mask_number, mask in enumerate(masks)
    ]


def _summarised(
    facet: Facet, mask: np.ndarray, of_models: np.ndarray, of_family: np.ndarray
) -> Importances:
    """Make the table's columns for the points in a mask.

    ``of_models`` holds (model, feature) importances, NaN for a model that has no weight in the
    mask. ``of_family`` holds the (feature,) importances of all the models together.
    """
    in_one_draw = of_models[..., None]
    result = facet.result.assign(importance=(("model", "feature", "draw"), in_one_draw))
    has_points = ~np.isnan(of_models).all(axis=1)
    if has_points.any():
        of_models = of_models[has_points]
    columns: Columns = {"importance": of_family, "sd_models": sample_sd(of_models, axis=0)}
    return Importances(facet.kind.at_points(result, mask), columns)
