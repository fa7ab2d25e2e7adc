"""What a model is fitted on: its training rows, and their target in its own space."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import row_positions
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.pool import Pool
from patchimp._methods.refit.fitting import Clone, OwnFit
from patchimp._methods.study import Study
from patchimp._routes.bound_model import BoundModel


@dataclass(frozen=True)
class Training:
    other_rows: np.ndarray  # the training rows of the store that are not scored too
    places: np.ndarray  # of the training rows in a pool, in the order and as often as given
    target: np.ndarray
    weights: np.ndarray | None
    label_of: dict[Any, Any]  # the class that each value of the target stands for
    inputs: BoundInputs

    @classmethod
    def of(cls, study: Study, model: int, fit: Clone | OwnFit) -> "Training":
        runner, given, targets = study.models[model], study.declared[model], study.targets
        if given.train is None:
            raise PatchimpError(
                f"Refit needs the rows that model {runner.name!r} was fitted on. Name them with "
                "Model(predictor, train=...)."
            )
        rows = row_positions(study.store, given.train, "train")
        target, label_of = targets.observed[rows], {}
        if targets.kind != "continuous" and len(targets.names) == 1:
            label_of = _labels(runner, targets.classes[0])
            column = {label: number for number, label in enumerate(label_of.values())}
            columns = pd.Series([column.get(label, np.nan) for label in targets.classes[0]])
            target = columns.reindex(target[:, 0]).to_numpy(float)[:, None]
        known = ~np.isnan(target)
        kept = known.any(axis=1) if fit.takes_gaps else known.all(axis=1)
        rows, target, known = rows[kept], target[kept], known[kept]
        if len(rows) < 2:
            raise PatchimpError(
                f"Model {runner.name!r} has {len(rows)} training row(s) with "
                f"{listing(targets.names)}, too few to fit it again. Check `train` and the target."
            )
        labels = study.store.variables["point"].values[rows]
        if targets.kind == "continuous":
            target = runner.scale.forward(target)
            unfit = (known & ~np.isfinite(target)).any(axis=1)
            _check(labels[unfit], runner, "a target that is not finite in its space")
        elif label_of:
            target = np.array([*label_of])[target.astype(np.intp)]
        elif known.all():
            target = target.astype(np.int64)
        weights = targets.weights[rows] if fit.takes_weights else None
        if weights is not None:
            unfit = ~(np.isfinite(weights) & (weights >= 0))
            _check(labels[unfit], runner, "`weights` that are missing or negative")

        others = np.setdiff1d(rows, runner.rows)
        places = pd.Index(np.concatenate([runner.rows, others])).get_indexer(pd.Index(rows))
        inputs = runner.inputs if given.inputs is None else replace(runner.inputs, as_matrix=False)
        target = target if len(targets.names) > 1 else target[:, 0]
        return cls(others, places, target, weights, label_of, inputs)

    def arrays(self, pool: Pool) -> Any:
        """As `Inputs.arrays` gives them."""
        values = {name: own[self.places] for name, own in pool.values.items()}
        return self.inputs.as_given(self.inputs.feed(replace(pool, values=values)).arguments)


def _labels(runner: BoundModel, classes: list[Any]) -> dict[Any, Any]:
    """An estimator learns its own labels, and anything else the numbers of its columns."""
    labels = list(runner.outputs.own_classes or classes)
    if len(labels) == 1:  # a single column is the last class
        labels = [*(label for label in classes if label not in labels), *labels]
    own = runner.adapter.classes() or ()
    return dict(zip(own if len(own) == len(labels) else range(len(labels)), labels, strict=True))


def _check(unfit: np.ndarray, runner: BoundModel, fault: str) -> None:
    if unfit.size:
        raise PatchimpError(
            f"The training points {listing(unfit)} of model {runner.name!r} have {fault}. Correct "
            "them, or leave them out of `train`."
        )
