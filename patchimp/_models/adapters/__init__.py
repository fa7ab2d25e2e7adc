"""Find the adapter for a model, without importing any framework that it does not use."""

import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from patchimp._core.errors import PatchimpError
from patchimp._models.adapters.base import Adapter

# By the package that a model's class, or one of its bases, comes from. The first match wins:
# a Keras model can be a torch module, and XGBoost's estimators extend scikit-learn's.
_ADAPTERS = {
    "keras": "keras.KerasAdapter",
    "torch": "torch.TorchAdapter",
    "onnxruntime": "onnx.OnnxAdapter",
    "onnx": "onnx.OnnxAdapter",
    "xgboost": "xgboost.XGBoostAdapter",
    "lightgbm": "lightgbm.LightGBMAdapter",
    "statsmodels": "statsmodels.StatsmodelsAdapter",
    "pygam": "pygam.PyGAMAdapter",
}


def adapt(predictor: Any, device: str | None, predict_kwargs: Mapping[str, Any]) -> Adapter:
    return _adapter_class(predictor)(predictor, device, predict_kwargs)


def _adapter_class(predictor: Any) -> type[Adapter]:
    packages = {base.__module__.partition(".")[0] for base in type(predictor).__mro__}
    if isinstance(predictor, str | os.PathLike) and os.fspath(predictor).lower().endswith(".onnx"):
        packages = {"onnx"}
    path = next((path for package, path in _ADAPTERS.items() if package in packages), None)
    if path is None and (hasattr(predictor, "predict_proba") or hasattr(predictor, "predict")):
        path = "estimator.EstimatorAdapter"
    if path is not None:
        module, name = path.split(".")
        return getattr(import_module(f"{__name__}.{module}"), name)
    if callable(predictor):
        return Adapter
    raise PatchimpError(
        f"Cannot predict with {predictor!r:.80}. Pass a function, a PyTorch or Keras model, an "
        ".onnx file, or a fitted model that has `predict_proba` or `predict`."
    )
