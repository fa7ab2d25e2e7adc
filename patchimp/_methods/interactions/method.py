"""The settings of `Interactions`, and the features that it can take."""

from dataclasses import dataclass

from patchimp._core.errors import PatchimpError, listing, whole_number
from patchimp._inputs.units import Features, check_no_overlap
from patchimp._methods.interactions.pairs import PairQuestion
from patchimp._methods.method import Method
from patchimp._methods.question import Question
from patchimp._methods.study import Study

MOST_TOP = 200  # which makes 19,900 pairs


@dataclass(frozen=True, kw_only=True, eq=False)
class Interactions(Method):
    """Which layers act together?

    Each point takes two features from one donor: each alone, and then both. If their effects add
    up, the prediction changes by the sum of the two single changes. What it does beyond that is
    their interaction, in the model's own space. No target is needed.

    Pairs soon become too many, so a first pass over a sample of the points finds the features
    that interact most with anything. It runs at once, even with ``compute=False``.

    Parameters
    ----------
    top
        How many of those features to keep. All of their pairs are measured.
    draws
        How many donors each point meets, one after another.
    seed
        It decides the donors, and the points of the first pass.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 3)), columns=list("abc"))
    >>> result = pi.importance(lambda t: 0.5 * t["a"] * t["b"] + t["c"], table, pi.Interactions())
    >>> pi.summary(result)["importance"].round(1).to_dict()
    {'a × b': 0.5, 'a × c': 0.0, 'b × c': 0.0}
    """

    top: int = 20
    draws: int = 5
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("top", whole_number("top", self.top, 2, MOST_TOP))

    @property
    def needs_target(self) -> bool:
        return False

    def question(self, study: Study) -> Question:
        _check_can_be_paired(study.features)
        # Until they have been screened, the first features stand in for the leading ones.
        return PairQuestion(self, study, chosen=range(min(self.top, len(study.features))))


def _check_can_be_paired(features: Features) -> None:
    """Refuse a lone feature, and groups that share a layer, whose swaps could never add up."""
    if len(features) < 2:
        raise PatchimpError(
            f"An interaction needs two features, and there is only {listing(features)}. Name more "
            "in `features`, or make smaller `groups`."
        )
    check_no_overlap(features, consequence="so they would seem to interact in any model")
