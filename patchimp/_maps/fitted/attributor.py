"""Attribute cells by a formula, and by swaps wherever the formula has not been tried."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._maps.background import SharedDonors
from patchimp._maps.fitted.clues import HALFWAY, LINEAR, Clues, Probe
from patchimp._maps.fitted.formula import Formula
from patchimp._maps.models import MappedModels
from patchimp._maps.tasks import in_batches, rows_of

# The reach is this many times the size that most labelled cells stay under. It does not go by the
# largest, as the few cells that are that large say little of the formula's error there.
_USUAL_QUANTILE = 0.98
_MARGIN = 1.5
_MARGIN_FOR_LEFT_OVER = 3  # which scatters more
_SMALL_LEFT_OVER = 0.05  # of the reach; about a third of the predictions' spread


@dataclass(frozen=True, eq=False)
class Reach:
    """How large a cell's clues may be, for the labelled cells to speak for it."""

    limits: np.ndarray  # for each target, or one for all classes
    by_target: bool

    @classmethod
    def of(cls, labelled: Clues, by_target: bool) -> "Reach":
        """Set a limit on the size of clues, a margin above that of most of the labelled cells.

        A formula is not trusted beyond it. With ``by_target`` each output has its own limit;
        otherwise the outputs are classes, which share one.
        """
        return cls(
            _MARGIN * np.quantile(_sizes(labelled, by_target), _USUAL_QUANTILE, axis=0), by_target
        )

    def holds(self, clues: Clues) -> np.ndarray:
        """Tell whether each row's clues are small enough for the formula to be trusted there."""
        return np.asarray((_sizes(clues, self.by_target) <= self.limits).all(axis=1))


def _sizes(clues: Clues, by_target: bool) -> np.ndarray:
    """Return the (row, target) Euclidean length of a row's basic clues and its prediction.

    Those are the clues from the background's mean gradient and from the gradient halfway to the
    mean patch. Without ``by_target`` the outputs are classes, which count as one target.
    """
    squares = np.square(clues.by_unit[[LINEAR, HALFWAY]], dtype=float).sum(axis=(0, 1))
    squares += clues.centred_prediction**2
    return np.sqrt(squares if by_target else squares.sum(axis=1, keepdims=True))


def most_left_over_of(formulas: Sequence[Formula], labelled: Clues, reach: Reach) -> np.ndarray:
    """Return, by output, how much of a prediction the formula may leave unexplained.

    More shows a cause that the labels never met, such as a rare class, and not whose it is.
    ``labelled`` is the clues of the labelled cells, and ``reach`` limits the size of clues.
    """
    left_over = np.abs([formula(labelled).left_over for formula in formulas])  # (output, cell)
    usual = np.quantile(left_over, _USUAL_QUANTILE, axis=1)
    return np.maximum(_MARGIN_FOR_LEFT_OVER * usual, _SMALL_LEFT_OVER * reach.limits)


@dataclass(frozen=True, eq=False)
class FittedValues:
    """The `Attributor` for networks, which takes a few gradients in each cell."""

    probe: Probe
    formulas: Sequence[Formula]  # by output
    reach: Reach
    most_left_over: np.ndarray  # (output,)
    fallback_donors: SharedDonors

    @property
    def draws(self) -> int:
        """What a cell costs, in walks: one for its gradients, and the stage's own."""
        return 1 + self.probe.stage.draws  # as the gradients cost about a walk at most

    @property
    def donor_labels(self) -> list[object]:
        """The labels of the donors for the cells at which the formula is not trusted."""
        return self.fallback_donors.donor_labels

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return (unit, row, output) values by the formulas, or else by swaps.

        The ``probe`` finds the clues. A row is far if it is too unlike the labelled cells.
        """
        values, is_far = self.by_formulas(self.probe.clues(models, pool))
        if is_far.any():
            far_cells = rows_of(pool, is_far).metered(pool.tick)
            values[:, is_far] = self.by_swaps(models, far_cells)
        return values

    def by_formulas(self, clues: Clues) -> tuple[np.ndarray, np.ndarray]:
        """Return (unit, row, output) values, and whether each row is too far out to keep them.

        It is if its clues are larger than ``reach`` allows, or if the formulas leave too much of
        its prediction unexplained.
        """
        by_output = [formula(clues) for formula in self.formulas]
        values = np.stack([valued.values for valued in by_output], axis=2)
        left_over = np.stack([valued.left_over for valued in by_output], axis=1)
        is_explained = (np.abs(left_over) <= self.most_left_over).all(axis=1)
        return values, ~(is_explained & self.reach.holds(clues))

    def by_swaps(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return (unit, row, output) values from walks to a few donors, with no formula."""
        donors = self.fallback_donors
        batches = in_batches(pool, models.batch_rows(donors.draws))
        return np.hstack([donors.attribute(models, batch.metered(pool.tick)) for batch in batches])
