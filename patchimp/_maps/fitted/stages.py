"""Which stages are worth trying for a map, and how many labels each can afford.

Costs are counted in swapped predictions, and not timed, so that a resumed run chooses the same.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._core.budgets import PROCESS_BYTES
from patchimp._maps.error import DRAWS_TO_TRY
from patchimp._maps.models import MappedModels

GRADIENT_DONORS = 8

# Under this, the labels would take much of the time of swaps, and be lost if no stage served.
_FEWEST_CELLS_IN_A_MAP = 2000
FEWEST_SAMPLED_CELLS, _MOST_SAMPLED_CELLS = 512, 1536
_MOST_SAMPLED_BYTES = 4 * PROCESS_BYTES
FEWEST_DRAWS = 3  # of a labelled cell; with fewer, its labels tell their own noise too poorly
FEWEST_LABELS = FEWEST_DRAWS * FEWEST_SAMPLED_CELLS
_CHEAP_PREDICTIONS = 200_000  # as the fewest labels of 60 units take; fewer units get more labels

# A shortcut makes a swapped prediction cheaper than a plain one.
_COST_FORWARDS = 2
_COST_BACKWARDS = 3  # for each output

_SHARE_FOR_GRADIENTS = 1 / 2  # the most that they may cost, of the cost of the fewest swaps
_SHARE_FOR_SET_UP = 1 / 4  # the most that the clues of the sample and the points may cost, likewise
_SHARE_FOR_LABELS = 1 / 2  # of what the map saves if they spare it the next stage


class Stage(NamedTuple):
    """The clues that each cell gets."""

    gradients: int  # halfway to the mean patch; then at the cell; then halfway to each donor
    draws: int = 0  # of swaps

    @property
    def has_donors(self) -> bool:
        """Whether it takes gradients halfway to donors. Their mean is one clue."""
        return self.gradients > GRADIENT_DONORS

    @property
    def clues(self) -> int:
        """How many clues it has. The first is from the mean gradient, which costs nothing."""
        return 1 + min(self.gradients, 2) + self.has_donors + bool(self.draws)

    def __str__(self) -> str:
        gradients = "1 gradient" if self.gradients == 1 else f"{self.gradients} gradients"
        return f"{gradients} and {self.draws} draws" if self.draws else gradients


_ALL_GRADIENTS = 2 + GRADIENT_DONORS
_STAGES = (
    Stage(1),
    Stage(2),
    Stage(_ALL_GRADIENTS),
    *(Stage(_ALL_GRADIENTS, draws) for draws in (4, 8, 16, 32)),
)


@dataclass(frozen=True)
class Costs:
    """The sizes that decide what a map costs."""

    cells: int
    points: int  # of the background
    outputs: int
    predictions_per_walk: int  # the predictions for one cell and one donor
    row_bytes: int
    most_labels: int = 16384

    @classmethod
    def of(cls, models: MappedModels, cells: int, points: int) -> "Costs":
        """Gather what decides a map's cost, given its counts of cells and background points."""
        predictions_per_walk = models.predictions_for_a_row(draws=1)
        return cls(cells, points, models.question.width, predictions_per_walk, models.row_bytes)

    @property
    def stages(self) -> list[Stage]:
        """The stages to try, cheapest first. There are none where swaps are the better way."""
        sample_fits = self.sampled_cells * self.row_bytes <= _MOST_SAMPLED_BYTES
        if self.cells < _FEWEST_CELLS_IN_A_MAP or not sample_fits:
            return []
        return [stage for stage in _STAGES if self._is_worth_trying(stage)]

    @property
    def sampled_cells(self) -> int:
        """How many cells get labels."""
        wanted = min(self.labels(_STAGES[0]) // FEWEST_DRAWS, PROCESS_BYTES // self.row_bytes)
        return int(np.clip(wanted, FEWEST_SAMPLED_CELLS, _MOST_SAMPLED_CELLS))

    def labels(self, stage: Stage) -> int:
        """Return the most labels that are worth making, to have a stage meet the goal.

        They may cost a part of what is saved if the next stage is not needed, and a few are always
        cheap. Costs are in swapped predictions. Stages compare as (gradients, draws) tuples.
        """
        cost = self.cost_of_a_cell(stage)
        dearer_costs = [self.cost_of_a_cell(other) for other in _STAGES if other > stage]
        saving = self.cells * (min(dearer_costs, default=2 * cost) - cost)
        cheap = min(_CHEAP_PREDICTIONS / self.predictions_per_walk, self.cells)
        worth_making = max(_SHARE_FOR_LABELS * saving / self.predictions_per_walk, cheap)
        return int(np.clip(worth_making, FEWEST_LABELS, self.most_labels))

    def cost_of_a_cell(self, stage: Stage) -> int:
        """Return a stage's cost for one cell, in swapped predictions, with two plain ones."""
        return (
            2 * _COST_FORWARDS
            + self._cost_of_gradients(stage)
            + stage.draws * self.predictions_per_walk
        )

    def _cost_of_gradients(self, stage: Stage) -> int:
        """Return what a stage's gradients cost for one cell, counted in swapped predictions."""
        return stage.gradients * (_COST_FORWARDS + _COST_BACKWARDS * self.outputs)

    def _is_worth_trying(self, stage: Stage) -> bool:
        """Tell whether a stage is cheap beside the fewest swaps that the map could take.

        That must hold for one cell's gradients, and for the clues of the background's points and
        the sampled cells, which the fit needs first.
        """
        swaps_of_a_cell = DRAWS_TO_TRY[0] * self.predictions_per_walk
        if self._cost_of_gradients(stage) > _SHARE_FOR_GRADIENTS * swaps_of_a_cell:
            return False
        set_up_rows = self.points + self.sampled_cells
        if stage.draws:  # by which time swaps alone would need more draws than these
            return set_up_rows <= self.cells / 2
        set_up = set_up_rows * self.cost_of_a_cell(stage)
        return set_up <= _SHARE_FOR_SET_UP * (self.points + self.cells) * swaps_of_a_cell
