"""Try a model's gradients on a few rows, before they are trusted with a run."""

import logging
from dataclasses import replace

import numpy as np

from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.pool import Feed, UnitCells, no_tick
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.bound_model import BoundModel
from patchimp._routes.gradients.differentiator import Differentiator
from patchimp._routes.gradients.output_weights import find_output_weights
from patchimp._routes.rounding import agree, rounding
from patchimp._routes.route import Unsupported
from patchimp._routes.runner import Runner

logger = logging.getLogger("patchimp")

_TRIAL_ROWS = 8
_SHORTCUT_TOLERANCE = 0.01  # of the largest share


def try_gradients(runner: Runner, seed: int, accelerate: bool) -> Differentiator:
    """Return what explains a model by its gradients, or refuse the model with the reason.

    With `accelerate`, it reuses the model's first layer if that gives the same shares.
    """
    model = runner.bound
    sample = model.inputs.feed(model.sample)
    try:
        output_weights = _output_weights(model, sample)
        on_whole_network = Differentiator(runner, output_weights, seed, reuse_first_layer=False)
        shares = _checked_shares(runner, on_whole_network, sample)
    except Unsupported as reason:
        raise PatchimpError(
            f"estimator='gradients' cannot explain model {model.name!r}, as {reason}. "
            "Use estimator='swaps', which works with every model."
        ) from reason
    if not accelerate:
        return on_whole_network

    try:
        shortcut = Differentiator(runner, output_weights, seed, reuse_first_layer=True)
        tolerance = _SHORTCUT_TOLERANCE * np.abs(shares).max()
        if not agree(_trial_shares(shortcut, sample), shares, tolerance):
            raise Unsupported("its shortcut gave other gradients than the model")
    except Exception as reason:  # such as a fused step that only runs forwards
        logger.info("Model %r is differentiated whole, as %s.", model.name, reason)
        return on_whole_network
    return shortcut


def try_gradients_at_rows(runner: Runner) -> Differentiator:
    """Return what gives a model's gradients at single rows, or raise the reason why it has none.

    It checks less than `try_gradients` does, as the caller must check what it makes of them.
    """
    model = runner.bound
    sample = model.inputs.feed(model.sample)
    output_weights = _output_weights(model, sample)
    differentiator = Differentiator(runner, output_weights, seed=0, reuse_first_layer=False)
    rows = differentiator.batches(min(sample.size, _TRIAL_ROWS))[0]
    differentiator.gradients_at([np.asarray(argument)[rows] for argument in sample.arguments])
    return differentiator


def _output_weights(model: BoundModel, sample: Feed) -> list[np.ndarray]:
    """Return, for each array that a model returns, its (element, output) weights in the scores."""
    returned = _differentiable_adapter(model)(*[argument.copy() for argument in sample.arguments])
    return find_output_weights(model.outputs, returned)


def _differentiable_adapter(model: BoundModel) -> NetworkAdapter:
    """Return a model's adapter, unless its framework or its inputs rule out gradients."""
    adapter = model.adapter
    if not isinstance(adapter, NetworkAdapter) or adapter.framework not in ("Torch", "Keras"):
        raise Unsupported("it is neither a PyTorch module nor a Keras model")
    if adapter.fixed_batch_size:
        raise Unsupported("its batch size is fixed")
    integer_input_names = [part.name for part in model.inputs.parts if part.holds_codes]
    if not integer_input_names:
        integer_input_names = [
            declared.name for declared in adapter.declared_inputs if "float" not in declared.dtype
        ]
    if integer_input_names:
        raise Unsupported(f"its input {listing(integer_input_names)} takes whole numbers")
    return adapter


def _trial_shares(differentiator: Differentiator, sample: Feed) -> np.ndarray:
    """Return the (draw, unit, row, output) shares for one draw of a sample's first rows."""
    feed = replace(sample, donors=sample.donors[:1, :_TRIAL_ROWS])
    return differentiator.explain(feed, no_tick).by_unit


def _checked_shares(runner: Runner, differentiator: Differentiator, sample: Feed) -> np.ndarray:
    """Return the trial's (draw, unit, row, output) shares; refuse a used unit with no gradient."""
    try:
        shares = _trial_shares(differentiator, sample)
    except PatchimpError:
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        raise Unsupported(f"it cannot be differentiated ({error!s:.200})") from error
    names_without_gradient = []
    for unit, unit_shares in zip(runner.units, shares.swapaxes(0, 1), strict=True):
        cells = runner.bound.inputs.cells(unit)
        if not unit_shares.any() and _acts_without_gradient(runner, differentiator, sample, cells):
            names_without_gradient.append(unit.name)
    if names_without_gradient:
        raise Unsupported(
            f"it uses {listing(names_without_gradient)} in a way that has no gradient"
        )
    return shares


def _acts_without_gradient(
    runner: Runner, differentiator: Differentiator, sample: Feed, unit: UnitCells
) -> bool:
    """Return whether a unit changes predictions with no gradient on the way, as codes do."""
    swapped_arguments = [np.array(argument) for argument in sample.arguments]
    for position, cells in unit.items():
        by_channel = np.moveaxis(
            swapped_arguments[position], sample.channel_axes[position], 1
        )  # a view
        by_channel[:, cells.channels] = by_channel[sample.donors[0]][:, cells.channels]
    baseline = runner.sample_predictions  # (row, output)
    if agree(runner.direct.predict_unswapped(swapped_arguments), baseline, rounding(baseline)):
        return False
    # Each row's donor is its own swapped copy, so the path between them moves that unit alone.
    arguments = [
        np.concatenate(pair) for pair in zip(sample.arguments, swapped_arguments, strict=True)
    ]
    donors = sample.size + np.arange(sample.size)[None]
    feed = Feed(tuple(arguments), sample.channel_axes, donors)
    return not differentiator.explain(feed, no_tick).by_unit.any()
