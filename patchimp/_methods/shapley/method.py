"""The user's settings."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

from patchimp._core.errors import PatchimpError, unknown
from patchimp._methods.method import Method
from patchimp._methods.question import Question
from patchimp._methods.scales import study_on_scale
from patchimp._methods.shapley.attribution import Attribution
from patchimp._methods.shapley.gradients import ExpectedGradients
from patchimp._methods.study import Study
from patchimp._models.rescaled import ScaleName

DRAWS_AT_POINTS = 8
_SCALES_IN_WORDS = {"model": "", "target": " in the target's units", "logit": " in logits"}
_ESTIMATORS = {"swaps": Attribution, "gradients": ExpectedGradients}


@dataclass(frozen=True, kw_only=True, eq=False)
class Shapley(Method):
    """What pushes each prediction up or down?

    A Shapley value is a feature's share of the distance from the mean prediction to the point's.
    Absent features are taken whole from the other scored points, of any fold. No target is needed;
    with one, the same predictions give SAGE, each feature's share of the loss that the model
    explains.

    Parameters
    ----------
    draws
        How many donors each point meets. Four times as many halve the standard errors. None
        means 8 at points, and in a map as many as `error` asks for. The values of most tree
        models are exact, and need no draws.
    error
        The relative root mean square error that a map's values should stay under. It has no
        effect at points, or if `draws` is given.
    estimator
        ``"swaps"`` exchanges whole patches, one feature after another. ``"gradients"`` is much
        quicker for a PyTorch or Keras network, and also gives each cell's share. Its values are
        expected gradients, which are near Shapley values but not equal, and it has no SAGE.
    scale
        What is shared out. ``"model"`` is the model's output as it is, such as a logarithm.
        ``"target"`` is the prediction in the target's units, or the probability, after any `clip`.
        ``"logit"`` is the log odds of that probability. Each prediction is put on the scale before
        any difference is taken.
    metric
        None ranks the features by their mean absolute attribution. ``"mse"``, or ``"brier"`` for
        classes, ranks them by SAGE.
    seed
        Donors and orders depend on it, on the scored rows and on the features.

    Examples
    --------
    >>> import pandas as pd, patchimp as pi
    >>> table = pd.DataFrame({"slope": [1.0, 2, 6], "ndvi": [0.0, 1, 2]})
    >>> result = pi.importance(lambda t: 2 * t["slope"], table, pi.Shapley())
    >>> result["attribution"].sel(feature="slope").round(6).values
    array([[-4., -2.,  6.]])
    """

    draws: int | None = None
    error: float = 0.1
    estimator: Literal["swaps", "gradients"] = "swaps"
    scale: ScaleName = "model"
    metric: Literal["mse", "brier"] | None = None
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws is not None and self.draws < 2:
            raise PatchimpError("Shapley needs 2 draws or more, to tell its own error. Draw more.")
        if not (isinstance(self.error, Real) and 0 < self.error < 1):
            raise PatchimpError(
                f"error must be a share between 0 and 1, such as 0.1, not {self.error!r:.80}."
            )
        self._set("error", float(self.error))
        if self.estimator not in list(_ESTIMATORS):
            raise unknown("estimator", self.estimator, list(_ESTIMATORS))
        if self.scale not in list(_SCALES_IN_WORDS):
            raise unknown("scale", self.scale, list(_SCALES_IN_WORDS))
        if self.metric not in (None, "mse", "brier"):
            raise PatchimpError(
                f"Shapley cannot rank by {self.metric!r:.80}, as only a squared error is shared "
                "out without bias. Pass metric='mse', or 'brier' for classes, or leave it out."
            )
        if self.metric and self.estimator == "gradients":
            raise PatchimpError(
                "SAGE needs the predictions of swaps, and estimator='gradients' makes none. Leave "
                "out `metric`, or use estimator='swaps'."
            )

    @property
    def needs_target(self) -> bool:
        return self.metric is not None

    def question(self, study: Study) -> Question:
        """Return the question at points. Its ``method`` has a whole number of draws."""
        at_points = replace(self, draws=self.draws or DRAWS_AT_POINTS)
        return _ESTIMATORS[self.estimator](at_points, study_on_scale(study, self.scale))

    def _title(self) -> str:
        name = "expected gradients" if self.estimator == "gradients" else "shapley"
        return name + _SCALES_IN_WORDS[self.scale]
