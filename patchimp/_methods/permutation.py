"""What does the model rely on?"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, unknown
from patchimp._inputs.pool import Pool
from patchimp._methods.donors import Donors, given_donors
from patchimp._methods.question import Question
from patchimp._methods.skill import SkillLost
from patchimp._methods.study import Study
from patchimp._methods.swapping import Swapping, private_copy
from patchimp._methods.training_means import training_means


@dataclass(frozen=True, kw_only=True, eq=False)
class Permutation(Swapping):
    """What does the model rely on?

    Each point takes one feature's whole patch from a donor point, and the model predicts again.
    The skill that it loses is the feature's importance.

    Parameters
    ----------
    draws
        How many donors each point meets, one after another.
    within
        Where donors come from: any scored point (None), square blocks of this size (``"10 km"``,
        or a number in the units of ``x`` and ``y``), the classes of this column, or one label for
        each point of the store.
    fill
        ``"mean"`` sets the feature to its training mean instead, in a single draw. It excludes
        ``within`` and ``donors``.
    metric
        The metric that ranks the features: a name, or a scikit-learn scorer or metric function.
        All built-in metrics are kept whichever it is. The default is ``auc`` for two classes and
        ``log_loss`` for more. For numbers it is ``rmse_transform`` if all models share a
        transform, and otherwise ``rmse``. ``"auto"`` takes ``rmse`` even with a transform.
    seed
        Donors depend on it and on the rows that a model's family scores, and on nothing else.
    donors
        Your own (draw, point) array of ``point`` labels, with a column for each scored row or for
        each row of the data; or a DataArray with a ``point`` coordinate.

    Examples
    --------
    >>> import patchimp as pi
    >>> print(pi.Permutation(draws=3, within=0.05, metric="ccc"))
    permutation within blocks of 0.05, 3 draws, ranked by ccc
    """

    fill: Literal["permute", "mean"] = "permute"
    donors: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fill not in ("permute", "mean"):
            raise unknown("fill", self.fill, ["permute", "mean"])
        if self.fill == "mean":
            self._set("draws", 1)
            for name in ("within", "donors"):
                if getattr(self, name) is not None:
                    raise PatchimpError(
                        f"fill='mean' uses no donors, so `{name}` has no meaning. Drop one of them."
                    )
        if self.donors is not None:
            self._take_donors()

    def _take_donors(self) -> None:
        """Check the user's own donors, keep a (draw, point) copy, and count the draws."""
        if self.within is not None:
            raise PatchimpError("`donors` already says who donates. Drop it, or drop `within`.")
        array = np.asarray(self.donors)
        if array.ndim != 2 or array.dtype.kind not in "iu" or not array.size:
            raise PatchimpError(
                "`donors` must be a (draw, point) array of integer `point` labels, not "
                f"{array.dtype} shaped {array.shape}."
            )
        donors = private_copy(self.donors)
        if isinstance(donors, xr.DataArray) and "point" in donors.dims:
            donors = donors.transpose(..., "point")
        self._set("donors", donors)
        self._set("draws", len(donors))

    def question(self, study: Study) -> Question:
        if self.fill == "mean":
            return _MeanFill(self, study)
        return SkillLost(self, study) if self.donors is None else _GivenDonors(self, study)

    def _title(self) -> str:
        if self.fill == "mean":
            return "mean fill"
        if self.donors is not None:
            return "permutation with given donors"
        return f"permutation{self._donors_phrase()}"


class _GivenDonors(SkillLost[Permutation]):
    def donors(self, rows: np.ndarray) -> Donors:
        """Look up the donors that the user gave for these rows of the store."""
        return given_donors(self.method.donors, rows, self.study.points, self.study.labels)


class _MeanFill(SkillLost[Permutation]):
    """Every row's donor is one made-up row, which holds the model's training means."""

    def __init__(self, method: Permutation, study: Study) -> None:
        super().__init__(method, study)
        self.mean_rows = [training_means(study, model) for model in range(len(self.models))]

    def donors(self, rows: np.ndarray) -> Donors:
        return Donors.none(rows)

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Predict the pool's cases with one donor for all: the made-up row of training means."""
        donors = np.zeros((1, len(pool.rows)), np.intp)
        try:
            return self.runners[model].predict(pool.donated_by(self.mean_rows[model], donors))
        except PatchimpError:
            raise
        except (ValueError, LookupError) as error:  # it has already predicted real rows
            raise PatchimpError(
                f"Model {self.models[model].name!r} failed once a feature was set to its mean, "
                f"with {type(error).__name__}: {error}\nIf a column holds class codes, give it "
                "the dtype 'category', which is held at its commonest class; or leave it out "
                "with `features`; or drop fill='mean'."
            ) from error
