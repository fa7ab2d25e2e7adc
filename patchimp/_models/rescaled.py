"""Read a model's predictions on another scale than the one it predicts on."""

from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._metrics.class_outputs import PROBABILITY_SLACK
from patchimp._metrics.scale import Scale
from patchimp._models.adapters.base import RawOutput
from patchimp._models.outputs import Outputs

ScaleName: TypeAlias = Literal["model", "target", "logit"]

# A probability is kept this far from 0 and 1, whose logits are infinite. Float32 comes no nearer 1.
LEAST_PROBABILITY = 1e-7
LARGEST_LOGIT = float(np.log((1 - LEAST_PROBABILITY) / LEAST_PROBABILITY))


@dataclass(frozen=True)
class _LogOdds(Scale):
    """The logit of each output's own probability, even where the outputs are rival classes."""

    def to_units(self, predicted: np.ndarray, exclusive: bool = False) -> np.ndarray:
        """Turn each logit into its own probability, never by a softmax across the outputs."""
        return super().to_units(predicted, exclusive=False)


@dataclass(frozen=True, kw_only=True)
class RescaledOutputs(Outputs):
    """Outputs that are in the target's units, or are logits. `scale` describes those.

    Every route reads its predictions through this, so none takes a difference before rescaling.
    """

    scale_name: Literal["target", "logit"]
    model_scale: Scale  # of what the model itself returns

    @property
    def has_linear_outputs(self) -> bool:
        """Whether the outputs are linear in what the model returns, which rescaled are not."""
        return False

    @property
    def are_log_odds_of_returned(self) -> bool:
        return (
            self.scale_name == "logit"
            and self.model_scale == Scale()
            and self.user_function is None
        )

    def __call__(self, raw: RawOutput, row_count: int) -> np.ndarray:
        """Read what the model returned for so many rows as (row, output), on the new scale.

        That is the target's own units if ``scale_name`` is "target", and else logits.
        """
        read_on_model_scale = Outputs(**_arguments_like(self, self.model_scale))
        predicted = read_on_model_scale(raw, row_count)
        in_units = self.model_scale.to_units(
            predicted.astype(float), exclusive=self.kind == "multiclass"
        )
        # A bound must not hide an infinity, which the run refuses.
        in_units = np.where(np.isinf(predicted), np.nan, in_units)
        rescaled = in_units if self.scale_name == "target" else self._logits(in_units)
        with np.errstate(over="ignore"):
            return rescaled.astype(predicted.dtype)

    def _logits(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the logits of probabilities, kept finite; refuse values outside 0 to 1."""
        is_outside = np.abs(probabilities - 0.5) > 0.5 + PROBABILITY_SLACK
        if is_outside.any():
            raise PatchimpError(
                f"scale='logit' needs probabilities, but model {self.model_name!r} predicts values "
                f"such as {probabilities[is_outside][0]:.4g}. Use scale='model' or 'target'."
            )
        probabilities = probabilities.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
        return np.log(probabilities) - np.log1p(-probabilities)


def on_scale(outputs: Outputs, scale_name: ScaleName) -> Outputs:
    """Return a way to read the same model's predictions on the scale of this name.

    "model" is the scale that it predicts on, "target" the target's own units, and "logit" the
    log odds. "scores" are a classifier's suitability on any scale.
    """
    if scale_name == "model" or isinstance(outputs, RescaledOutputs):
        return outputs
    model_scale = outputs.scale
    if model_scale.name == "scores":
        raise PatchimpError(
            f"Model {outputs.model_name!r} has transform='scores', and scores have no other scale. "
            "Leave out `scale`."
        )
    new_scale = Scale() if scale_name == "target" else _LogOdds("logits")
    are_softmax_logits = outputs.returns_logits and outputs.kind == "multiclass"
    is_there_already = model_scale.transform == new_scale.transform and not are_softmax_logits
    if is_there_already and model_scale.clip is None:
        return outputs
    arguments = _arguments_like(outputs, new_scale)
    return RescaledOutputs(**arguments, scale_name=scale_name, model_scale=model_scale)


def _arguments_like(outputs: Outputs, scale: Scale) -> dict[str, Any]:
    """Return the arguments for a plain `Outputs` that is like this one, but for its scale."""
    arguments = {field.name: getattr(outputs, field.name) for field in fields(Outputs)}
    arguments["scale"] = scale
    return arguments
