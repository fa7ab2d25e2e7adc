"""pyGAM's models, which know their columns only by position."""

from patchimp._models.adapters.estimator import EstimatorAdapter
from patchimp._models.adapters.tabular import not_fitted


class PyGAMAdapter(EstimatorAdapter):
    def check_usable(self) -> None:
        if not hasattr(self.predictor, "coef_"):
            raise not_fitted(self.predictor)

    def fitted_width(self) -> int | None:
        return self.predictor.statistics_["m_features"]
