"""What a model is fitted on: some rows of the store, and their target in the model's own space."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import row_positions
from patchimp._methods.refit.recipes import Recipe
from patchimp._methods.study import Study
from patchimp._models.adapters.base import Label
from patchimp._models.observed import Targets
from patchimp._routes.bound_model import BoundModel


@dataclass(frozen=True)
class Training:
    """The rows of one fit, with what its recipe is given for each."""

    rows: np.ndarray  # positions in the store, in the order and as often as the user gave them
    target: np.ndarray  # (row,), or (row, target) if there are several
    weights: np.ndarray | None  # None if the recipe takes none

    def without(self, left_out: np.ndarray) -> "Training":
        """Return the training set that lacks some rows of the store."""
        is_kept = ~np.isin(self.rows, left_out)
        weights = None if self.weights is None else self.weights[is_kept]
        return Training(self.rows[is_kept], self.target[is_kept], weights)


def declared_training_rows(study: Study, model: int) -> np.ndarray:
    """Return the positions in the store that the user says a model was fitted on."""
    train = study.declared[model].train
    if train is None:
        raise PatchimpError(
            f"Fitting model {study.models[model].name!r} again needs the rows that it was fitted "
            "on. Name them with Model(predictor, train=...)."
        )
    return row_positions(study.store, train, "train")


def training_set(study: Study, model: int, recipe: Recipe, rows: np.ndarray) -> Training:
    """Make a model's training set of those among some rows that have the target.

    ``observed`` becomes ``target``: transformed, or as the codes that the model gives its classes.
    """
    bound, targets = study.models[model], study.targets
    class_of_code = classes_by_code(bound, targets)
    observed = targets.observed[rows]  # (row, target)
    if class_of_code:
        observed = _code_numbers(observed, targets.classes[0], list(class_of_code.values()))
    is_known = ~np.isnan(observed)
    is_usable = is_known.any(axis=1) if recipe.takes_gaps else is_known.all(axis=1)
    rows, observed, is_known = rows[is_usable], observed[is_usable], is_known[is_usable]
    if len(rows) < 2:
        raise PatchimpError(
            f"Model {bound.name!r} has {len(rows)} training row(s) with "
            f"{listing(targets.names)}, too few to fit it again. Check `train` and the target."
        )

    if targets.kind == "continuous":
        target = bound.scale.forward(observed)
        is_faulty = (is_known & ~np.isfinite(target)).any(axis=1)
        _refuse(study.labels[rows[is_faulty]], bound, "a target that is not finite in its space")
    elif class_of_code:
        target = np.array(list(class_of_code))[observed.astype(np.intp)]
    else:  # several targets of two classes, which stay floats if they have gaps
        target = observed.astype(np.int64) if is_known.all() else observed

    weights = None
    if recipe.takes_weights:
        weights = targets.weights[rows]
        is_faulty = ~np.isfinite(weights) | (weights < 0)
        _refuse(study.labels[rows[is_faulty]], bound, "`weights` that are missing or negative")
    return Training(rows, target if len(targets.names) > 1 else target[:, 0], weights)


def classes_by_code(bound: BoundModel, targets: Targets) -> dict[Label, Label]:
    """Return the class that each value in a fit's target stands for, if it is one of classes.

    These codes are an estimator's own labels, and for anything else the numbers of its columns.
    """
    if targets.kind == "continuous" or len(targets.names) > 1:
        return {}
    all_classes = targets.classes[0]
    classes = list(bound.outputs.model_classes or all_classes)
    if len(classes) == 1:  # a single column is the last class
        classes = [label for label in all_classes if label not in classes] + classes
    estimators_classes = bound.adapter.classes() or ()
    codes = estimators_classes if len(estimators_classes) == len(classes) else range(len(classes))
    return dict(zip(codes, classes, strict=True))


def _code_numbers(
    class_numbers: np.ndarray, all_classes: list[Label], model_classes: list[Label]
) -> np.ndarray:
    """Renumber (row, 1) classes from the run's order to a model's; NaN for any that it lacks."""
    number_in_model = {label: number for number, label in enumerate(model_classes)}
    renumbering = pd.Series([number_in_model.get(label, np.nan) for label in all_classes])
    return renumbering.reindex(class_numbers[:, 0]).to_numpy(float)[:, None]


def _refuse(faulty_points: np.ndarray, bound: BoundModel, fault: str) -> None:
    """Raise an error if any training points, given by their labels, have a fault."""
    if faulty_points.size:
        raise PatchimpError(
            f"The training points {listing(faulty_points)} of model {bound.name!r} have {fault}. "
            "Correct them, or leave them out of `train`."
        )
