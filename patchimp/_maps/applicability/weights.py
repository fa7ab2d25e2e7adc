"""How much each layer counts in a distance: as the user says, or as the models respond to it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, unknown
from patchimp._engine.monitor import Stopped
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Features, Unit
from patchimp._maps.models import MappedModels
from patchimp._maps.refusals import Sieve
from patchimp._maps.tasks import ModelTasks, in_batches, rows_of
from patchimp._routes.bound_model import BoundModel

# Whether to map it, or the weight of each feature.
Applicability: TypeAlias = bool | Mapping[str, float] | pd.Series

SWAPPED_PAIRS = 1024  # of a training point and its donor, that measure the weights
_FEWEST_PAIRS = 128  # for one of many models
_ROWS_IN_A_TASK = 128  # fixed, as they donate to each other
_SHARE_KEPT = 0.99  # of the squared weights


def given_weights(given: object, layers: Features, features: Features) -> np.ndarray:
    """Check the user's weights, and return one for each layer.

    A group's layers share its squared weight equally, and a layer that is not named has 0.
    ``layers`` and ``features`` both map names to channels. The largest weight is made 1.
    """
    if not isinstance(given, Mapping | pd.Series):
        raise PatchimpError(
            "`applicability` must be True, False, or a weight for each feature, as in "
            f"{{{next(iter(features))!r}: 1.0}}, not {given!r:.80}."
        )
    channels_of = layers | features
    squared_weights = np.zeros(len(layers))  # (layer,)
    for name, weight in given.items():
        if name not in channels_of:
            raise unknown("feature in `applicability`", name, channels_of)
        if not isinstance(weight, Real) or not np.isfinite(float(weight)):
            raise PatchimpError(
                f"The weight of {name!r} in `applicability` must be a finite number, not "
                f"{weight!r:.80}."
            )
        channels = set(channels_of[str(name)])
        is_member = np.array([not channels.isdisjoint(layer) for layer in layers.values()])
        squared_weights[is_member] += max(float(weight), 0) ** 2 / is_member.sum()
    if not squared_weights.any():
        raise PatchimpError(
            "No weight in `applicability` is above 0, so all cells would look alike. Give one "
            "that is, or pass applicability=True to have the weights measured."
        )
    return np.sqrt(squared_weights / squared_weights.max())


def measured_weights(
    training: Pool, witness: Pool, layers: Features, tasks: ModelTasks
) -> np.ndarray:
    """Return the root mean square change in prediction when each layer is swapped, the largest 1.

    ``training`` holds some training points, and ``witness`` a row that the models accept. All
    outputs count alike. The weakest layers, which hold a hundredth of the squares, get 0.
    """
    pools = in_batches(training, _ROWS_IN_A_TASK)
    pairs_for_a_model = max(SWAPPED_PAIRS / len(tasks.models.question.models), _FEWEST_PAIRS)
    pairs_for_a_row = pairs_for_a_model / len(training.rows)
    by_pool = tasks.on_pools(
        "Weighting layers", _summed_changes, pools, witness, layers, pairs_for_a_row
    )
    sums, counts = np.sum(by_pool, axis=0)  # each is (layer, output)
    mean_squares = sums / np.where(counts > 0, counts, 1)
    total_by_output = mean_squares.sum(axis=0)
    squared_weights = (mean_squares / np.where(total_by_output > 0, total_by_output, 1)).sum(axis=1)
    # A model that refuses every swap of a layer certainly depends on it.
    squared_weights[~counts.any(axis=1)] = squared_weights.max() or 1
    if not squared_weights.any():
        return np.ones(len(layers))
    descending = np.sort(squared_weights)[::-1]
    least_kept = descending[
        np.searchsorted(descending.cumsum(), _SHARE_KEPT * squared_weights.sum())
    ]
    return np.where(
        squared_weights >= least_kept, np.sqrt(squared_weights / squared_weights.max()), 0
    )


class _Changes(NamedTuple):
    """What swaps did to predictions, weighted by model. Both arrays are (layer, output)."""

    sums: np.ndarray  # of the squared changes
    counts: np.ndarray  # of the swaps that the models accepted


def _summed_changes(
    models: MappedModels, pool: Pool, witness: Pool, layers: Features, pairs_for_a_row: float
) -> _Changes:
    """Swap each layer among a pool's rows, and sum the squared changes by (layer, output).

    Each model gives a row several donors or, if ``pairs_for_a_row`` is under 1, takes some rows.
    Rows that a model refuses are left out. The counts are of the swaps that were predicted.
    """
    bound_models, width = models.question.models, models.question.width
    outputs = np.full((len(bound_models), len(pool.rows), width), np.nan)
    Sieve(models.outputs, witness).fill(outputs, pool)
    accepted = rows_of(pool, np.flatnonzero(np.isfinite(outputs).all(axis=(0, 2))))
    row_count = len(accepted.rows)
    changes = _Changes(np.zeros((len(layers), width)), np.zeros((len(layers), width)))
    if row_count < 2:
        return changes

    draws = min(math.ceil(pairs_for_a_row), row_count - 1)
    stride = min(max(round(1 / pairs_for_a_row), 1), row_count)
    steps_to_donor = np.arange(1, draws + 1)[:, None]
    pairs = replace(accepted, donors=(np.arange(row_count) + steps_to_donor) % row_count)
    for number, bound in enumerate(bound_models):
        dealt_rows = np.arange(number % stride, row_count, stride)  # positions among the accepted
        squares = _squared_changes(bound, pairs.subset(dealt_rows), layers)
        is_known = np.isfinite(squares)
        model_weight = models.weights[number] if models.weights else 1
        changes.sums[:] += model_weight * squares.sum(axis=(1, 2), where=is_known)
        changes.counts[:] += model_weight * is_known.sum(axis=(1, 2))
    return changes


def _squared_changes(bound: BoundModel, pool: Pool, layers: Features) -> np.ndarray:
    """Return (layer, draw, row, output) squared changes; NaN for a layer that cannot be swapped.

    The map itself may swap only whole groups, so a refusal here must not stop it. ``layers`` maps
    names to channels.
    """
    layer_cells = [
        bound.inputs.cells(Unit(layer, frozenset(channels))) for layer, channels in layers.items()
    ]
    direct = replace(bound.direct, units=layer_cells)
    feed = bound.inputs.feed(pool)
    squares = np.zeros((len(layers), *pool.donors.shape, bound.outputs.width))

    def try_swaps(layer_numbers: list[int]) -> bool:
        """Fill in these layers' squared changes, and tell whether the model took the swaps."""
        try:
            baseline, swapped = direct.predict(feed, [(n,) for n in layer_numbers], pool.tick)
        except (Stopped, MemoryError):
            raise
        except Exception:
            return False
        squares[layer_numbers] = np.square(swapped - baseline, dtype=float)
        return True

    layers_read = [number for number, cells in enumerate(layer_cells) if cells]
    if not try_swaps(layers_read):
        refused = [number for number in layers_read if not try_swaps([number])]
        squares[refused] = np.nan
    return squares
