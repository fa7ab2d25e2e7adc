"""Try a model and its shortcut on a few rows, before trusting them with the run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, warn
from patchimp._inputs.pool import Argument, UnitCells, no_tick
from patchimp._inputs.units import Unit
from patchimp._metrics.class_outputs import check_reading
from patchimp._routes.bound_model import BoundModel
from patchimp._routes.choice import find_shortcut
from patchimp._routes.direct import Direct
from patchimp._routes.rounding import agree, rounding
from patchimp._routes.route import Route, Unsupported, Workload
from patchimp._routes.runner import Runner
from patchimp._routes.validity import check_valid

logger = logging.getLogger("patchimp")

_ROWS_TO_CHECK_A_SHORTCUT = 4


def try_model(
    bound: BoundModel, units: Sequence[Unit], predictions: float, wants_exact: bool = False
) -> Runner:
    """Check a model, and return the runner that predicts its swaps of these units.

    The runner has a shortcut if the model allows one and so many ``predictions`` repay its set-up.
    That is a count: pass 0 to call the model exactly as given, and infinity to insist on a
    shortcut. With ``wants_exact``, a sum of trees gets its shortcut for any number but 0.
    """
    sample_predictions = check_measurable(bound)
    swaps_rings = any(unit.rings is not None for unit in units)
    if swaps_rings and bound.inputs.layout == "table":
        # A ring is no column, so the table of windows' means is made only after each swap.
        bound = replace(bound, inputs=replace(bound.inputs, tabulates_late=True))

    # A route knows only the units that reach the model, and numbers them from 0.
    route_numbers = {}
    route_units: list[UnitCells] = []
    for number, unit in enumerate(units):
        cells = bound.inputs.cells(unit)
        if cells:
            route_numbers[number] = len(route_units)
            route_units.append(cells)
    direct = replace(bound.direct, units=route_units)

    runner = Runner(
        bound, units, route_numbers, sample_predictions, _expected_predictions(bound), direct
    )
    runner.check_expected(bound.sample)
    if not predictions or not route_units or bound.inputs.tabulates_late:
        return runner
    return replace(runner, shortcut=_checked_shortcut(runner, predictions, wants_exact))


def check_measurable(bound: BoundModel) -> np.ndarray:
    """Refuse a model that cannot be measured, and return its (row, output) for its sample."""
    arguments = bound.sample_arguments()
    with explained_failure(bound.name, arguments):
        sample_predictions = bound.direct.predict_unswapped(arguments)
    check_valid(bound.outputs, sample_predictions[None], bound.sample.labels)
    if bound.outputs.kind != "continuous":
        check_reading(bound.name, bound.scale, sample_predictions)
    _check_repeatable(bound, arguments, sample_predictions)
    return sample_predictions


def raw_sample_output(bound: BoundModel) -> object:
    """Return whatever the model itself returns for its sample, before any of it is picked."""
    arguments = [argument.copy() for argument in bound.sample_arguments()]
    with explained_failure(bound.name, arguments):
        return bound.adapter(*arguments)


@contextmanager
def explained_failure(model_name: str, arguments: Sequence[Argument]) -> Iterator[None]:
    """Reword the failure of a model's first call, which most likely means unfit inputs."""
    try:
        yield
    except PatchimpError:
        raise
    except Exception as error:
        described = " and ".join(_describe(argument) for argument in arguments)
        raise PatchimpError(
            f"Model {model_name!r} failed on {described} with {type(error).__name__}: {error}\n"
            "If it takes other arguments, describe them with Model(predictor, Inputs(...))."
        ) from error


def _describe(argument: Argument) -> str:
    """Return a few words on one of a model's arguments, for a message."""
    if isinstance(argument, pd.DataFrame):
        return f"a table of {list(argument.columns)!r:.300}"
    return f"an array shaped {argument.shape}"


def _check_repeatable(
    bound: BoundModel, arguments: Sequence[Argument], sample_predictions: np.ndarray
) -> None:
    """Refuse a model whose prediction for a row is not fixed.

    ``sample_predictions`` is what it predicted for all the rows of ``arguments`` at once.
    """
    tolerance = rounding(sample_predictions, bound.rounding_share)

    def is_same_for(positions: np.ndarray) -> bool:
        """Tell whether the rows at these positions, as a batch alone, get the same predictions."""
        again = bound.direct.predict_unswapped(
            [argument.take(positions, axis=0) for argument in arguments]
        )
        return agree(again, sample_predictions[positions], tolerance)

    all_rows = np.arange(len(sample_predictions))
    if not is_same_for(all_rows):
        raise PatchimpError(
            f"Model {bound.name!r} is not deterministic: its predictions differ between calls on "
            "the same rows, and that noise would count as importance. Turn off dropout and "
            "sampling, or predict a fixed average."
        )
    # One half may hold the batch's largest and smallest values, but then the other does not.
    first_half, second_half = np.split(all_rows, [len(all_rows) // 2])
    if not (is_same_for(first_half[::-1]) and is_same_for(second_half)):
        raise PatchimpError(
            f"Model {bound.name!r} depends on the batch: its predictions for a row differ with the "
            "rows around it. Give batch norm running statistics, and scale inputs by fixed "
            "training values, not by those of the batch."
        )


def _expected_predictions(bound: BoundModel) -> np.ndarray | None:
    """Return the (scored row, output) predictions that the user expects, if any.

    The user may have saved the model's whole output, or only what its ``output`` picks.
    """
    expected = bound.expected
    if expected is None:
        return None
    if bound.outputs.picker is None:
        return expected.picked_from_whole(bound.outputs)
    if expected.is_shaped_like(raw_sample_output(bound), len(bound.sample.rows)):
        return expected.picked_from_whole(bound.outputs)
    return expected.already_picked(bound.outputs)


def _checked_shortcut(runner: Runner, prediction_count: float, wants_exact: bool) -> Route | None:
    """Return a shortcut that is worth so many predictions and agrees with the model, if any.

    With ``wants_exact``, a sum of trees gets its shortcut however few the predictions are.
    """
    bound = runner.bound
    workload = Workload(
        sample=bound.inputs.feed(bound.sample),
        units=runner.direct.units,
        read_outputs=bound.outputs,
        batch_size=bound.batch_size,
        prediction_count=prediction_count,
        has_linear_outputs=bound.outputs.has_linear_outputs,
        model_lock=bound.model_lock,
        reads_log_odds=bound.outputs.are_log_odds_of_returned,
        wants_exact=wants_exact,
    )
    try:
        shortcut = find_shortcut(bound.adapter, workload)
        if shortcut is not None and not _agrees_with_the_model(shortcut, runner, workload):
            raise Unsupported("its shortcut gave other answers than the model")
    except Unsupported as reason:
        logger.info("Model %r is called directly, as %s.", bound.name, reason)
        return None
    except Exception as error:
        warn(
            f"The shortcut for model {bound.name!r} broke ({error!r:.200}), perhaps with a new "
            "release of its library. The model is called directly, which is right but slower. "
            "Pass accelerate=False to skip the attempt."
        )
        return None
    return shortcut


def _agrees_with_the_model(shortcut: Route, runner: Runner, workload: Workload) -> bool:
    """Return whether a shortcut gives the model's own predictions for every unit that it takes."""
    direct: Direct = runner.direct
    if runner.bound.inputs.layout == "table":
        # A call of a table model costs more than its rows do, so a few full calls are quickest.
        direct = replace(direct, fewest_calls=1)
    spread_rows = np.linspace(0, workload.sample.size - 1, _ROWS_TO_CHECK_A_SHORTCUT)
    feed = workload.sample.subset(np.unique(spread_rows.astype(int)))
    by_shortcut = shortcut.predict(feed, workload.single_unit_swaps, no_tick)
    by_model = direct.predict(feed, workload.single_unit_swaps, no_tick)

    swapped_predictions = by_model.swapped.reshape(-1, runner.bound.outputs.width)
    all_model_predictions = np.concatenate([runner.sample_predictions, swapped_predictions])
    tolerance = rounding(all_model_predictions, runner.bound.rounding_share)
    # The baselines are compared first, and then the swapped predictions.
    for offered, model_predictions in zip(by_shortcut, by_model, strict=True):
        if offered.shape != model_predictions.shape:
            return False
        is_offered = ~np.isnan(offered)
        if not agree(offered[is_offered], model_predictions[is_offered], tolerance):
            return False
    return True
