"""The user's settings."""

from dataclasses import dataclass
from typing import Literal

from patchimp._core.errors import unknown, whole_number
from patchimp._methods.effects.accumulated import AccumulatedEffects
from patchimp._methods.effects.grids import MOST_EDGES
from patchimp._methods.effects.partial import PartialDependence
from patchimp._methods.method import Method
from patchimp._methods.question import Question
from patchimp._methods.study import Study

_QUESTIONS = {"accumulated": AccumulatedEffects, "partial": PartialDependence}


@dataclass(frozen=True, kw_only=True, eq=False)
class Effects(Method):
    """Which way does each feature act, and over what range?

    Each point's whole patch is shifted until its centre has another value, and a categorical layer
    becomes each of its classes in turn. No target is needed.

    Parameters
    ----------
    kind
        ``"accumulated"`` gives accumulated local effects, centred and in the model's own space. A
        point moves only to the edges of its own bin, so the model sees values near those that
        occur. ``"partial"`` gives partial dependence: the mean prediction, in the target's units or
        as a probability, when every point has an edge's value.
    bins
        The most bins for a feature. They hold equal shares of the points' weight.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame({"slope": [1, 2, 3, 4], "clay": [20, 10, 30, 10]})
    >>> def model(rows):
    ...     return rows["slope"] ** 2 + rows["clay"]
    >>> pi.importance(model, table, pi.Effects())["effect"].sel(feature="slope").values
    array([[-6.5, -3.5,  1.5,  8.5]])
    >>> result = pi.importance(model, table, pi.Effects(kind="partial"))
    >>> result["effect"].sel(feature="slope").values
    array([[18.5, 21.5, 26.5, 33.5]])
    """

    kind: Literal["accumulated", "partial"] = "accumulated"
    bins: int = 20

    def __post_init__(self) -> None:
        if self.kind not in list(_QUESTIONS):
            raise unknown("kind", self.kind, list(_QUESTIONS))
        self._set("bins", whole_number("bins", self.bins, 1, MOST_EDGES))

    @property
    def needs_target(self) -> bool:
        return False

    def question(self, study: Study) -> Question:
        return _QUESTIONS[self.kind](self, study, self.bins)

    def _title(self) -> str:
        name = "partial dependence" if self.kind == "partial" else "accumulated local effects"
        return f"{name}, 1 bin" if self.bins == 1 else f"{name}, {self.bins} bins"
