"""XGBoost's boosters and its scikit-learn wrappers."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xgboost

from patchimp._inputs.pool import Argument
from patchimp._models.adapters.base import Label, Predictor, RawOutput
from patchimp._models.adapters.estimator import EstimatorAdapter

_FLOAT_TYPES = {np.dtype(np.float32), np.dtype(np.float64)}


class XGBoostAdapter(EstimatorAdapter):
    """Calls a wrapper as any estimator, and gives a bare `Booster` its `DMatrix`."""

    def read_model(self, predictor: Predictor) -> None:
        """Read it as any estimator, and note its objective and its number of classes."""
        self.is_booster = isinstance(predictor, xgboost.Booster)
        super().read_model(predictor)
        booster = self.predictor if self.is_booster else self.predictor.get_booster()
        learner = json.loads(booster.save_config())["learner"]
        self.objective = learner["objective"]["name"]
        self.class_count = int(learner["learner_model_param"]["num_class"])  # 0 unless multiclass
        if learner["gradient_booster"]["name"] == "gblinear":
            self.thread_safe = False

    def fitted_names(self) -> list[str] | None:
        """Return the names of the columns that it was fitted on, if they had any."""
        return self.predictor.feature_names if self.is_booster else super().fitted_names()

    def fitted_width(self) -> int | None:
        """Return how many columns it was fitted on."""
        return self.predictor.num_features() if self.is_booster else super().fitted_width()

    def predict(self, *arguments: Argument) -> RawOutput:
        """Predict from aligned arguments, which a bare `Booster` takes as a `DMatrix`."""
        if self._takes_array(*arguments):  # which saves it 2 ms, under the GIL, for 60 columns
            return super().predict(np.ascontiguousarray(arguments[0]))
        if not self.is_booster:
            return super().predict(*arguments)
        matrix = xgboost.DMatrix(*arguments, enable_categorical=True, nthread=1)
        if self.objective != "multi:softmax":
            return self.predictor.predict(matrix, **self.predict_kwargs)
        from scipy.special import softmax

        # This objective's own prediction is the winning class, but the metrics need probabilities.
        options = self.predict_kwargs | {"output_margin": True}
        return softmax(self.predictor.predict(matrix, **options), axis=1)

    def _takes_array(self, *arguments: Argument) -> bool:
        """Return whether the arguments are one frame of floats, for one of XGBoost's wrappers."""
        is_wrapper = type(self.predictor) in (xgboost.XGBRegressor, xgboost.XGBClassifier)
        # Only a wrapper of trees predicts in place. Any other wants its columns' names.
        if not is_wrapper or self.predictor.booster == "gblinear" or len(arguments) != 1:
            return False
        (table,) = arguments
        return isinstance(table, pd.DataFrame) and set(table.dtypes) <= _FLOAT_TYPES

    def classes(self) -> Sequence[Label] | None:
        """Return a wrapper's classes, or number those of a bare multiclass `Booster`."""
        labels = super().classes()
        if labels is None and self.class_count > 0:
            return list(range(self.class_count))
        return labels
