"""Find the adapter for a model, without importing any framework that it does not use."""

import os
from collections.abc import Mapping

from patchimp._core.errors import PatchimpError
from patchimp._core.reticulate import is_called_from_r
from patchimp._models.adapters.base import Adapter, Predictor
from patchimp._models.adapters.estimator import EstimatorAdapter
from patchimp._models.adapters.pygam import PyGAMAdapter


def adapt(
    predictor: Predictor, device: str | None, predict_kwargs: Mapping[str, object]
) -> Adapter:
    """Return the adapter that calls a predictor, or refuse one that cannot be used."""
    return _adapter_class(predictor)(predictor, device, predict_kwargs)


def _adapter_class(predictor: Predictor) -> type[Adapter]:
    """Choose by the packages that the predictor's class and its bases come from.

    The order matters: a Keras model can be a PyTorch module, and XGBoost's estimators extend
    scikit-learn's.
    """
    packages = {base.__module__.partition(".")[0] for base in type(predictor).__mro__}
    if "keras" in packages:
        from patchimp._models.adapters.keras import KerasAdapter

        return KerasAdapter
    if "torch" in packages:
        from patchimp._models.adapters.torch import TorchAdapter

        return TorchAdapter
    if "onnx" in packages or "onnxruntime" in packages or _is_onnx_path(predictor):
        from patchimp._models.adapters.onnx import OnnxAdapter

        return OnnxAdapter
    if "xgboost" in packages:
        from patchimp._models.adapters.xgboost import XGBoostAdapter

        return XGBoostAdapter
    if "lightgbm" in packages:
        from patchimp._models.adapters.lightgbm import LightGBMAdapter

        return LightGBMAdapter
    if "statsmodels" in packages:
        from patchimp._models.adapters.statsmodels import StatsmodelsAdapter

        return StatsmodelsAdapter
    if "pygam" in packages:
        return PyGAMAdapter
    if hasattr(predictor, "predict_proba") or hasattr(predictor, "predict"):
        return EstimatorAdapter
    if callable(predictor):
        return Adapter
    if is_called_from_r():
        raise PatchimpError(
            "An R model cannot be passed as it is. Pass a function that predicts with it, such as "
            "function(x) predict(model, x)."
        )
    raise PatchimpError(
        f"Cannot predict with {predictor!r:.80}. Pass a function, a PyTorch or Keras model, an "
        ".onnx file, or a fitted model that has `predict_proba` or `predict`."
    )


def _is_onnx_path(predictor: Predictor) -> bool:
    is_path = isinstance(predictor, str | os.PathLike)
    return is_path and os.fspath(predictor).lower().endswith(".onnx")
