"""What each point adds to an importance by being in the background of other points' values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._metrics.scale import Scale
from patchimp._report.contents import names, settings_of
from patchimp._report.points import holds_all_points, scored_points


@dataclass(frozen=True, eq=False)
class SavedBackground:
    """The points that a model's values were measured from, as positions in the result."""

    rows: np.ndarray  # sorted
    # For each (draw, point of the result), where among `rows` its donor and its recipient are.
    donors: np.ndarray
    recipients: np.ndarray

    def added_as_partner(self, rows: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Return what each background point adds to an importance through feature interactions.

        ``deviations`` are the weighted (draw, row) contributions of these ``rows`` to the
        importance, less each row's mean. Each is credited to the row's donor in that draw, and to
        the recipient that the row gave to. ``self.donors`` and ``self.recipients`` are (draw,
        point).
        """
        amounts, background_size = deviations.ravel() / len(deviations), len(self.rows)
        as_donor = np.bincount(self.donors.take(rows, axis=1).ravel(), amounts, background_size)
        as_recipient = np.bincount(
            self.recipients.take(rows, axis=1).ravel(), amounts, background_size
        )
        return as_donor + as_recipient


class SavedBackgrounds:
    """The backgrounds of one family's models. The folds of a family share one."""

    def __init__(self, result: xr.Dataset) -> None:
        """Find each model's background in a Shapley result, from the donors that it saved.

        It is the model's own points if they hold all their donors, and else all the family's
        points.
        """
        if not holds_all_points(result):
            raise _lacks_points()
        self._is_scored = scored_points(result)  # (model, point)
        labels = result.variables["donor"].transpose("model", "draw", "point").values
        positions = result.get_index("point").get_indexer(pd.Index(labels.ravel()))
        # (model, draw, point) positions, or -1
        donors = np.where(self._is_scored[:, None], positions.reshape(labels.shape), -1)
        is_of_family = np.asarray(self._is_scored.any(axis=0))

        # Releases up to 0.2 gave each fold a background of its own.
        self.of_model: list[SavedBackground] = []  # by the model's number
        shared = None
        for is_scored, donors_of_model in zip(self._is_scored, donors, strict=True):
            background = _closed_background(is_scored, donors_of_model)
            if background is None:
                shared = shared or _closed_background(is_of_family, donors.max(axis=0))
                background = shared
            if background is None:
                raise _lacks_points()
            self.of_model.append(background)
        self._folds_share_a_background = shared is not None

    def extended_to_background(self, by_model: np.ndarray) -> np.ndarray:
        """Extend (model, point, class) values to each model's whole background.

        At the points of another fold, a model is taken to agree with those that scored them.
        """
        if not self._folds_share_a_background:
            return by_model
        is_scored = self._is_scored[..., None]
        with np.errstate(invalid="ignore"):  # at the points of other families
            mean = by_model.sum(axis=0, where=is_scored) / is_scored.sum(axis=0)
        return np.where(is_scored, by_model, mean)


def _closed_background(is_member: np.ndarray, donors: np.ndarray) -> SavedBackground | None:
    """Make a background of the points in a mask, or None if they have donors outside it.

    ``donors`` are (draw, point) positions in the result, and -1 for a point that it lacks.

    In a draw each point gives to one other, so sorting the donors gives each point's recipient.
    """
    points = np.flatnonzero(is_member)
    donors = donors[:, points]
    if (donors < 0).any() or not is_member[donors].all():
        return None
    # Both are (draw, point of the result), and hold positions among the background's points.
    donor_positions, recipient_positions = np.zeros((2, len(donors), len(is_member)), np.intp)
    donor_positions[:, points] = np.searchsorted(points, donors)
    recipient_positions[:, points] = donor_positions[:, points].argsort(axis=1)
    return SavedBackground(points, donor_positions, recipient_positions)


def _lacks_points() -> PatchimpError:
    return PatchimpError(
        "An interval needs all the points that the values were measured from, each once, and so "
        "every fold. Pass the whole result, and choose the points with `by`, as in "
        "by=result['x'] < 500."
    )


class LossSpace(NamedTuple):
    """One model's predictions in the space in which SAGE measures its loss."""

    centred: np.ndarray  # (point, class) predictions, less their mean
    slope: float  # their mean change for a change of 1 in the model's own outputs


def loss_spaces(result: xr.Dataset, backgrounds: SavedBackgrounds) -> list[LossSpace]:
    """Return each model's predictions over its background, on the scale of SAGE's loss.

    They are centred, and come with their slope against the model's own outputs. That is 1, unless
    the outputs are logits, whose loss is measured on probabilities.
    """
    outputs = result.variables["baseline_prediction"].transpose("model", "point", ...).values
    # (model, point, class)
    outputs = backgrounds.extended_to_background(outputs.reshape(*outputs.shape[:2], -1))
    # On the logit scale, each class has log odds of its own.
    are_rival_classes = outputs.shape[2] > 1 and settings_of(result).get("scale") != "logit"
    spaces = []
    for of_model, transform in zip(outputs, names(result, "transform"), strict=True):
        centred_outputs = of_model - np.nanmean(of_model, axis=0)
        if transform != "logits":
            spaces.append(LossSpace(centred_outputs, 1.0))
            continue
        probabilities = Scale("logits").to_units(of_model, are_rival_classes)
        probabilities = probabilities - np.nanmean(probabilities, axis=0)
        slope = np.nansum(probabilities * centred_outputs) / (np.nansum(centred_outputs**2) or 1)
        spaces.append(LossSpace(probabilities, slope))
    return spaces
