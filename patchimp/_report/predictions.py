"""Read a result's saved predictions back into the target's units."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics import Metric, Scale

_BYTES_AT_ONCE = 1 << 28


class SavedModel:
    """One model of a result that has been narrowed to one target."""

    def __init__(self, result: xr.Dataset, number: int) -> None:
        def read(name: str) -> np.ndarray:
            return (
                result.variables[name]
                .isel(model=number)
                .transpose("point", ..., missing_dims="ignore")
                .values
            )

        self.name = str(read("model"))
        self.kind = result.attrs["target_kind"]
        self.baseline = read("baseline_prediction")
        self.observed = result.variables["observed"].values.astype(float)
        self.weights = result.variables["weight"].values.astype(float)
        self._skill = read("baseline").item()
        unscored = np.isnan(self.baseline.reshape(len(self.observed), -1)[:, 0])
        self.rows = np.flatnonzero(~unscored & ~np.isnan(self.observed))
        transform, clip = (
            str(read("transform")),
            (read("clip_low").item(), read("clip_high").item()),
        )
        if transform == "custom":
            outputs, units, forward = map(read, ("knot_output", "knot_units", "observed_transform"))
            self.scale = Scale(
                (lambda _: forward, lambda raw: np.interp(raw, outputs, units)), clip
            )
        else:
            self.scale = Scale(None if transform == "none" else transform, clip)

    def check_baseline(self, metric: Metric) -> None:
        """Refuse predictions that do not give back the result's own baseline of this metric."""
        observed = self.truth(metric.in_model_space)[self.rows]
        predicted = self.convert(self.baseline[None, self.rows], metric.in_model_space)
        [skill] = metric.kernel(observed, predicted, self.weights[self.rows])
        if not np.isclose(skill, self._skill, rtol=1e-3, atol=1e-6):
            raise PatchimpError(
                f"The saved predictions of {self.name!r} do not give back its {metric.name}. "
                "Either points were dropped from the result (choose them with `rows` in the run "
                "instead), or its `transform` mixes several outputs (apply it inside the model)."
            )

    def truth(self, in_model_space: bool = False) -> np.ndarray:
        """The target at every point of the result."""
        return self.scale.forward(self.observed[:, None])[:, 0] if in_model_space else self.observed

    def convert(self, raw: np.ndarray, in_model_space: bool = False) -> np.ndarray:
        """Saved outputs as the metrics take them."""
        raw = self.scale.to_float(raw, self.kind != "continuous")
        if in_model_space:
            return raw
        if self.kind == "multiclass":
            return self.scale.to_units(raw, exclusive=True)
        return self.scale.to_units(raw[..., None])[..., 0]


def saved_models(result: xr.Dataset) -> list[SavedModel]:
    """The result's models, once it is known to hold their predictions."""
    needed = ["prediction", "baseline_prediction", "observed", "weight", "transform"]
    if missing := [name for name in needed if name not in result.variables]:
        raise PatchimpError(
            f"This needs the saved predictions, but the result lacks {listing(missing)}. "
            "Pass the whole result."
        )
    return [SavedModel(result, number) for number in range(result.sizes["model"])]


def by_feature(result: xr.Dataset) -> Iterator[np.ndarray]:
    """Each feature's predictions, (model, draw, point[, label]), reading a few at a time."""
    cube = result.variables["prediction"]
    features = cube.sizes["feature"]
    step = max(1, _BYTES_AT_ONCE * features // cube.nbytes)
    for start in range(0, features, step):
        block = cube.isel(feature=slice(start, start + step)).compute()
        yield from block.transpose("feature", "model", "draw", "point", ...).values
