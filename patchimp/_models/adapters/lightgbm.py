"""LightGBM's boosters and its scikit-learn wrappers."""

from collections.abc import Sequence
from typing import Any

import lightgbm

from patchimp._inputs.pool import Argument
from patchimp._models.adapters.estimator import EstimatorAdapter


class LightGBMAdapter(EstimatorAdapter):
    @property
    def booster(self) -> Any:
        return getattr(self.predictor, "booster_", self.predictor)

    def fitted_names(self) -> list[str] | None:
        names = self.booster.feature_name()
        made_up = [f"Column_{position}" for position in range(len(names))]
        return None if names == made_up else names

    def fitted_width(self) -> int | None:
        return self.booster.num_feature()

    def predict(self, *arguments: Argument) -> Any:
        if isinstance(self.predictor, lightgbm.Booster):
            return self.predictor.predict(*arguments, **{"num_threads": 1} | self.predict_kwargs)
        return super().predict(*arguments)

    def classes(self) -> Sequence[Any] | None:
        count = self.booster.num_model_per_iteration()
        return super().classes() or (list(range(count)) if count > 1 else None)
