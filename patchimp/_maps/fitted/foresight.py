"""Foresee whether a map's values will be fitted, and to what."""

from dataclasses import dataclass, replace

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._maps.background import Background
from patchimp._maps.fitted.clues import HALFWAY, Probe, centres_of
from patchimp._maps.fitted.search import costs_of, fit_within_error
from patchimp._maps.fitted.stages import FEWEST_LABELS
from patchimp._maps.models import MappedModels
from patchimp._maps.plan import MapCall
from patchimp._maps.tasks import ModelTasks

WALKS_IN_A_PILOT = 2 * FEWEST_LABELS


@dataclass(frozen=True, eq=False)
class ForeseenFit:
    """An `Attributor` to time, as it costs what a map's fitted values will. It has no formula."""

    probe: Probe
    walks: int  # that the map's labels may take
    predictions: int  # for a cell, counting a gradient as one

    @property
    def draws(self) -> int:
        """What a cell costs, in walks: one for its gradients, and the stage's own."""
        return 1 + self.probe.stage.draws

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Find a pool's clues so that they can be timed, and return one in place of values."""
        return self.probe.clues(models, pool).by_unit[HALFWAY]


def foreseen_fit(
    call: MapCall, background: Background, tasks: ModelTasks, with_pilot: bool
) -> ForeseenFit | None:
    """Foresee which stage a map's formula will take, with its costs; or None if none serves.

    ``with_pilot`` fits each stage to a few labels to see. Otherwise the first is assumed. The probe
    finds a stage's clues.
    """
    costs = costs_of(call)
    if with_pilot:
        pilot_costs = replace(costs, most_labels=WALKS_IN_A_PILOT)
        fitted = fit_within_error(call, background, tasks, pilot_costs)
        if fitted is None:
            return None
        probe = fitted[0].probe
    else:
        probe = Probe.of(costs.stages[0], centres_of(background, tasks), background, call.models)
    stage = probe.stage
    predictions = 1 + stage.gradients + stage.draws * costs.predictions_per_walk
    return ForeseenFit(probe, costs.labels(stage), predictions)
