"""Steps reuse memory and swaps share calls, which changes no answer."""

import numpy as np
import pytest
import torch
from torch import nn

from patchimp._inputs.pool import Cells, no_tick
from patchimp._routes.first_layer.network import Network
from tests.routes.first_layer import designs
from tests.routes.first_layer.designs import Net, conv, head, ready
from tests.routes.first_layer.harness import (
    assert_agrees,
    feed_of,
    patches,
    shortcut,
    to_onnx,
    torch_predictor,
    usual_swaps,
)


def test_a_number_may_stand_for_a_tensor():
    x = patches()
    net = ready(nn.Sequential(conv(), Net(lambda x: x * torch.eq(x > 0, True)), head()), x)
    feed, swaps = feed_of(x), usual_swaps()
    assert_agrees(shortcut(net, feed, swaps), torch_predictor(net), feed, swaps)


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.GELU("tanh")], ids=str)
def test_activations_in_place_give_the_same_and_keep_nan(activation):
    x = patches()
    layers = nn.Conv2d(8, 32, 3), Net(lambda x: (x + 1.9).sqrt()), nn.Conv2d(32, 32, 3), activation
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 16), activation, nn.Linear(16, 1))
    torch.manual_seed(0)
    for weight in net.parameters():
        nn.init.normal_(weight, std=0.07)
    feed, swaps = feed_of(x), usual_swaps()
    wanted = torch_predictor(net)(x)
    assert 0 < np.isnan(wanted).sum() < len(x)
    baseline = shortcut(net, feed, swaps).predict(feed, no_tick).baseline
    np.testing.assert_allclose(baseline, wanted, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "onnx"])
@pytest.mark.parametrize("draws", [1, 6, 11])
@pytest.mark.parametrize("batch_bytes", [6_000, 50_000, 400_000])
def test_any_stack_of_swaps_and_draws_agrees(framework, draws, batch_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(Network, "batch_bytes", lambda _: batch_bytes)
    x = patches(12, 16)
    wide = nn.Conv2d(16, 24, 3, padding=1)
    wide.weight.data[:, 9] = 0
    forward = lambda first, last, x: last(first(x).tanh() + x[:, :1] * x[:, 1:2])  # noqa: E731
    net = ready(designs.Net(forward, wide, head()), x)
    model = to_onnx(net, [x], tmp_path / "net.onnx") if framework == "onnx" else net
    swaps = [
        {0: Cells(np.array(group))} for group in ([9], [2, 3, 4], [0], [5], [1, 6], [7, 8], [1])
    ]
    feed, ticks = feed_of(x, draws=draws), []
    route = shortcut(model, feed, swaps)
    baseline, swapped = assert_agrees(route, torch_predictor(net), feed, swaps)
    assert (swapped[0] == baseline).all()
    route.predict(feed, ticks.append)
    assert sum(ticks) == len(swaps) * draws * len(x)
