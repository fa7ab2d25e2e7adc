"""Run a shortcut with no probe to catch its faults, beside a naive loop over the model."""

import warnings

import numpy as np

from patchimp._inputs.pool import Cells, Feed
from patchimp._models.adapters import adapt
from patchimp._models.adapters.tensors import map_arrays
from tests.reference import Shortcut, naive_loop, swapped

CHANNELS, WINDOW, ROWS = 8, 7, 10
RARE_ROW = 7  # past the rows from which a graph is read


def patches(rows=ROWS, channels=CHANNELS, window=WINDOW, seed=0):
    shape = (rows, channels, window, window)
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def read(output, rows):
    heads = [output[name] for name in sorted(output)] if isinstance(output, dict) else output
    heads = heads if isinstance(output, dict | list | tuple) else [output]
    return np.hstack([np.asarray(head).reshape(rows, -1) for head in heads])


def usual_swaps(masks=False, window=WINDOW):
    """Single channels, a pair, a scattered group and all; with masks, a centre and its ring."""
    groups = [[0], [1], [2, 3], [4], [5, 7], [1, 4, 6], list(range(CHANNELS))]
    swaps = [{0: Cells(np.array(group))} for group in groups]
    centre = np.zeros((window, window), bool)
    centre[window // 2, window // 2] = True
    for group in ([0], groups[-1]) if masks else ():
        swaps += [{0: Cells(np.array(group), where)} for where in (centre, ~centre)]
    return swaps


def feed_of(*arguments, last=False, draws=2):
    size = len(arguments[0])
    axes = tuple(argument.ndim - 1 if last else 1 for argument in arguments)
    return Feed(arguments, axes, (np.arange(size) + np.arange(1, draws + 1)[:, None]) % size)


def shortcut(model, feed, swaps, device=None, batch_size=None, sample=slice(3)):
    rows = np.arange(feed.size)[sample]
    return Shortcut.of(adapt(model, device, {}), feed.subset(rows), swaps, read, batch_size, np.inf)


def naive(predict, feed, swaps):
    """The baseline, and (swap, draw, row, output)."""

    def call(arguments):
        return read(predict(*arguments), feed.size)

    return call(swapped(feed, {}, None)), naive_loop(call, feed, swaps, feed.donors)


def assert_agrees(route, predict, feed, swaps, declines=False):
    """Every prediction that the route takes on is the naive loop's, to float32 rounding."""
    by_route = route.predict(feed, lambda _: None)
    for predicted, true in zip(by_route, naive(predict, feed, swaps), strict=True):
        taken = ~np.isnan(predicted)
        assert taken.any() if declines else taken.all()
        scale = np.median(np.abs(true[taken]))
        np.testing.assert_allclose(
            predicted[taken], true[taken], rtol=1e-4, atol=1e-4 * scale + 1e-6
        )
    return by_route


def units_of(*groups):
    return [{0: Cells(np.array(group))} for group in groups]


def naive_walks(predict, feed, units, orders):
    """(draw, way, step, row, output), with one whole call of the model for each step."""

    def walk(starts, ends, order):
        arguments = [argument[starts] for argument in feed.arguments]
        yield read(predict(*arguments), feed.size)
        for unit in order:
            for position, cells in units[unit].items():
                pair = arguments[position], feed.arguments[position][ends]
                axis = feed.channel_axes[position]
                walking, at_end = (np.moveaxis(array, axis, 1) for array in pair)
                walking[:, cells.channels] = at_end[:, cells.channels]
            yield read(predict(*arguments), feed.size)

    rows = np.arange(feed.size)
    return np.array(
        [
            [list(walk(rows, donors, order)), list(walk(donors, rows, order))]
            for donors, order in zip(feed.donors, orders, strict=True)
        ]
    )


def assert_walks_agree(route, predict, feed, units, declines=False):
    orders = np.random.default_rng(0).random((feed.draws, len(units))).argsort(axis=1)
    walked = route.walk(feed, orders, lambda _: None)
    true, taken = naive_walks(predict, feed, units, orders), ~np.isnan(walked)
    assert taken.any() if declines else taken.all()
    scale = np.median(np.abs(true[taken]))
    np.testing.assert_allclose(walked[taken], true[taken], rtol=1e-4, atol=1e-4 * scale + 1e-6)
    return walked


def torch_predictor(module):
    import torch

    def predict(*arrays):
        with torch.no_grad():
            return map_arrays(torch.Tensor.numpy, module(*map(torch.tensor, arrays)))

    return predict


def to_onnx(module, arrays, path, free_batch=True):
    import torch

    names = [f"x{position}" for position in range(len(arrays))]
    axes = {name: {0: "rows"} for name in names} if free_batch else None
    example = tuple(torch.tensor(array[:4]) for array in arrays)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, example, path, input_names=names, dynamic_axes=axes, dynamo=False,
            do_constant_folding=False,
        )  # fmt: skip
    return path
