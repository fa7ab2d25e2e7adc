"""LightGBM's boosters and its scikit-learn wrappers."""

from collections.abc import Sequence

import lightgbm

from patchimp._inputs.pool import Argument
from patchimp._models.adapters.base import Label, RawOutput
from patchimp._models.adapters.estimator import EstimatorAdapter


class LightGBMAdapter(EstimatorAdapter):
    """Learns the model's columns and classes from its `Booster`, whether wrapped or bare."""

    @property
    def booster(self) -> lightgbm.Booster:
        return getattr(self.predictor, "booster_", self.predictor)

    def fitted_names(self) -> list[str] | None:
        """Return its columns' names; None if LightGBM made them up, as it does for an array."""
        names = self.booster.feature_name()
        names_for_an_array = [f"Column_{position}" for position in range(len(names))]
        return None if names == names_for_an_array else names

    def fitted_width(self) -> int | None:
        """Return how many columns it was fitted on."""
        return self.booster.num_feature()

    def predict(self, *arguments: Argument) -> RawOutput:
        """Predict from aligned arguments. A bare `Booster` is held to one thread."""
        if isinstance(self.predictor, lightgbm.Booster):
            options = {"num_threads": 1} | self.predict_kwargs
            return self.predictor.predict(*arguments, **options)
        return super().predict(*arguments)

    def classes(self) -> Sequence[Label] | None:
        """Return a wrapper's classes, or number those of a bare multiclass `Booster`."""
        labels = super().classes()
        trees_per_round = self.booster.num_model_per_iteration()  # one a class, if multiclass
        if labels is None and trees_per_round > 1:
            return list(range(trees_per_round))
        return labels
