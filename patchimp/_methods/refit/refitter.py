"""Fit one model again with some channels held, and call the new fit as the model is called.

A channel is *held* when every row has its training mean. It then tells a fit nothing, and yet the
model keeps its shape.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from patchimp._inputs.pool import Pool, StoreArrays, no_tick
from patchimp._inputs.units import Unit
from patchimp._methods.refit.chance import shared_generators_seeded
from patchimp._methods.refit.recipes import Recipe
from patchimp._methods.refit.training import Training, classes_by_code
from patchimp._methods.study import Study
from patchimp._methods.training_means import holding, training_means
from patchimp._models.adapters import adapt
from patchimp._models.adapters.base import Predictor
from patchimp._routes.bound_model import BoundModel
from patchimp._routes.trial import check_measurable, explained_failure
from patchimp._routes.validity import check_valid

_FEWEST_CALLS = 3  # see `Direct`; on a few rows, a call of a model costs more than its rows do


@dataclass(frozen=True)
class NewFit:
    """A model that has been fitted again, with the rows of the pool that it was fitted from."""

    bound: BoundModel
    values: StoreArrays  # of all the pool's rows, with the fit's channels held
    pool: Pool

    def predict_scored_rows(self) -> np.ndarray:
        """Return its (row, output) predictions for the rows that the model is scored on."""
        scored_values = {name: array[: len(self.pool.rows)] for name, array in self.values.items()}
        [predicted] = self.predict_swaps(replace(self.pool, values=scored_values), units=[])
        return predicted

    def predict_swaps(self, pool: Pool, units: Sequence[Unit]) -> np.ndarray:
        """Return a pool's (case, row, output): its rows as they are, and then each unit's draws.

        The fit is used only once, which would not repay the trial and the set-up of a shortcut.
        """
        bound = self.bound
        unit_cells = [bound.inputs.cells(unit) for unit in units]
        direct = replace(bound.direct, units=unit_cells, fewest_calls=_FEWEST_CALLS)
        feed = bound.inputs.feed(pool)
        swaps = [(number,) for number in range(len(units))]
        with explained_failure(bound.name, feed.arguments):
            baseline, swapped = direct.predict(feed, swaps, no_tick)
        cases = np.concatenate([baseline[None], swapped.reshape(-1, *baseline.shape)])
        check_valid(bound.outputs, cases, pool.labels)
        return cases


class Refitter:
    """Fits one model again. Its pools hold the model's scored rows, and then `other_rows`."""

    def __init__(self, study: Study, model: int, recipe: Recipe, rows_to_fit: np.ndarray) -> None:
        """Prepare to fit one of a study's models again, by a recipe.

        ``rows_to_fit`` are all the rows of the store that any of its fits may learn from. Held
        channels take their values from the row of training means. A code is what stands for a class
        in the target that a fit is given.
        """
        declared = study.declared[model]
        self.bound = study.models[model]
        self.recipe = recipe
        self.other_rows = np.setdiff1d(rows_to_fit, self.bound.rows)
        self._pool_rows = np.concatenate([self.bound.rows, self.other_rows])
        self._mean_row = _with_whole_numbers(training_means(study, model), self.bound.sample.values)
        self._class_of_code = classes_by_code(self.bound, study.targets)
        self._device = declared.device
        # A fit gets what the user's own `Inputs.arrays` gives, which is a frame for any table.
        self._fit_inputs = self.bound.inputs
        if declared.inputs is not None:
            self._fit_inputs = replace(self.bound.inputs, as_matrix=False)

    def positions_in_pool(self, rows: np.ndarray) -> np.ndarray:
        """Return where some rows of the store are in a pool's values."""
        return pd.Index(self._pool_rows).get_indexer(pd.Index(rows))

    @contextmanager
    def fitted(
        self, pool: Pool, training: Training, held: Collection[str], seed: int, name: str
    ) -> Iterator[NewFit]:
        """Fit the model with some channels held. ``name`` is what errors call the new fit.

        Use the fit only inside the block, as the user's function may train one object every time.
        The pool holds both the scored and the training rows.
        """
        with nullcontext() if self.recipe.shares_threads else shared_generators_seeded(seed):
            pool.tick(0)  # which raises if the run was stopped while this waited for its turn
            values = holding(pool.values, self.bound.inputs, held, self._mean_row)
            training_positions = self.positions_in_pool(training.rows)
            training_values = {
                source: array[training_positions] for source, array in values.items()
            }
            feed = self._fit_inputs.feed(replace(pool, values=training_values))
            arrays = self._fit_inputs.as_given(feed.arguments)
            with self.bound.thread_settings():
                predictor = self.recipe.fit(name, arrays, training.target, training.weights, seed)
            bound = self._bound_anew(predictor, name)
            if not held:  # every run has such a fit, which stands for the others
                check_measurable(bound)
            yield NewFit(bound, values, pool)

    def _bound_anew(self, predictor: Predictor, name: str) -> BoundModel:
        """Put a new predictor in the model's place. It need not be of the model's own library."""
        bound = self.bound
        adapter = adapt(predictor, self._device, bound.adapter.predict_kwargs)
        inputs = bound.inputs
        if inputs.names:
            adapter.name_inputs(inputs.names)
        if inputs.layout == "table" and not adapter.takes_frames:
            inputs = replace(inputs, as_matrix=True)

        outputs = replace(bound.outputs, model_name=name)
        fitted_class_codes = None if outputs.picker else adapter.classes()
        if fitted_class_codes is not None and set(fitted_class_codes) <= set(self._class_of_code):
            outputs = replace(
                outputs, model_classes=[self._class_of_code[code] for code in fitted_class_codes]
            )

        return replace(
            bound,
            name=name,
            adapter=adapter,
            inputs=inputs,
            outputs=outputs,
            model_lock=nullcontext(),  # no other thread has this predictor
            expected=None,
        )


def _with_whole_numbers(mean_row: StoreArrays, real_rows: StoreArrays) -> StoreArrays:
    """Round the mean of each column of integers, as a model may take those for class codes."""
    rounded = dict(mean_row)
    for name, column in real_rows.items():
        if column.ndim == 1 and pd.api.types.is_integer_dtype(column.dtype):
            rounded[name] = pd.Series(mean_row[name]).round().astype(column.dtype).values
    return rounded
