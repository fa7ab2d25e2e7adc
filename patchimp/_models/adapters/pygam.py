"""pyGAM's models, which know their columns only by position."""

from patchimp._models.adapters.estimator import EstimatorAdapter
from patchimp._models.adapters.tabular import not_fitted


class PyGAMAdapter(EstimatorAdapter):
    """Calls a GAM as any estimator; it only tells of its fit in another way."""

    def check_usable(self) -> None:
        if not hasattr(self.predictor, "coef_"):
            raise not_fitted(self.predictor)

    def fitted_width(self) -> int | None:
        """Return how many columns it was fitted on."""
        return self.predictor.statistics_["m_features"]
