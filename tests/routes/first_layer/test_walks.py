"""A walk by the running first-layer sum is the naive loop's, step by step."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import patchimp as pi
from patchimp._inputs.pool import Cells, Feed, no_tick
from patchimp._routes.route import Unsupported
from tests.methods.shapley.enumeration import enumerated
from tests.routes.first_layer import designs
from tests.routes.first_layer.harness import (
    RARE_ROW,
    assert_walks_agree,
    feed_of,
    patches,
    shortcut,
    to_onnx,
    torch_predictor,
    units_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

SINGLES = units_of(*([channel] for channel in range(8)))
GROUPS = units_of([0], [2, 3], [1, 4, 6], [7])  # and one channel stays
DESIGNS = [
    *({"first": name} for name in designs.FIRST),
    *({"bypass": name} for name in designs.BYPASSES),
    *({"before": [name], "later": "excitation"} for name in ("logarithm", "crop", "relief")),
]


def check(design, framework, folder, units, batch_size=None):
    x = patches()
    gated = design.get("bypass") == "rare gate"
    x[RARE_ROW, 4, 0, 0] = 51 if gated else 0
    net = designs.build(x, **design)
    model = to_onnx(net, [x], folder / "net.onnx") if framework == "onnx" else net
    feed = feed_of(x, draws=3)
    if found := shortcut(model, feed, units, batch_size=batch_size):
        assert_walks_agree(found.route, torch_predictor(net), feed, units, declines=gated)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_ordinary_networks_are_walked(design, tmp_path):
    assert check(design, "torch", tmp_path, SINGLES)
    assert check(design, "onnx", tmp_path, GROUPS)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    design=designs.designs(),
    framework=st.sampled_from(["torch", "onnx"]),
    units=st.sampled_from([SINGLES, GROUPS]),
    batch_size=st.sampled_from([None, 2, 7, 25]),
)
def test_generated_networks_agree(design, framework, units, batch_size, tmp_path_factory):
    found = check(design, framework, tmp_path_factory.getbasetemp(), units, batch_size)
    assert found or not designs.SEPARATE.keys() >= {*design["before"]}


def test_two_windows_and_columns_behind_a_gate():
    def forward(near, far, dense, head, small, large, columns):
        gate = dense(columns).sigmoid()
        mixed = gate * near(small).mean((2, 3)).tanh() + (1 - gate) * far(large).amax((2, 3))
        return head(torch.cat([mixed, columns[:, :1]], 1))

    large = patches()
    arguments = large[..., 2:5, 2:5].copy(), large, patches(channels=3, seed=1)[..., 0, 0].copy()
    layers = designs.conv(), designs.conv(), nn.Linear(3, 4), designs.head()
    net = designs.ready(designs.Net(forward, *layers), *arguments)
    units = [unit | {1: unit[0]} for unit in SINGLES] + [{2: unit[0]} for unit in SINGLES[:3]]
    units[0] |= units.pop()  # a group of a layer and a column
    feed = feed_of(*arguments, draws=4)
    assert_walks_agree(shortcut(net, feed, units).route, torch_predictor(net), feed, units)


@pytest.mark.parametrize("framework", ["torch", "onnx"])
def test_an_unused_unit_takes_a_step_of_exactly_zero(framework, tmp_path):
    x = patches(rows=37)
    net = designs.build(x, later="wide")
    first, _, _ = net.layers[0]
    with torch.no_grad():
        first.weight[:, 2] = 0  # it reaches no filter
        first.weight[1:, 5] = 0  # it reaches one, which nothing reads
        net.layers[0][1][1].weight[:, 0] = 0
    model = to_onnx(net, [x], tmp_path / "net.onnx") if framework == "onnx" else net
    feed, orders = feed_of(x, draws=8), (np.arange(8) + np.arange(8)[:, None]) % 8
    walked = shortcut(model, feed, SINGLES).route.walk(feed, orders, no_tick)
    moved = np.diff(walked, axis=2).any(axis=(1, 3, 4))
    np.testing.assert_array_equal(moved, ~np.isin(orders, [2, 5]))


def test_only_the_pairs_with_a_missing_cell_are_declined():
    x = patches()
    net = designs.build(x)
    x[RARE_ROW, 3, 1, 1] = np.nan
    feed = feed_of(x)
    route = shortcut(net, feed, SINGLES).route
    walked = assert_walks_agree(route, torch_predictor(net), feed, SINGLES, declines=True)
    touched = (feed.donors == RARE_ROW) | (np.arange(feed.size) == RARE_ROW)
    np.testing.assert_array_equal(np.isnan(walked).any(axis=(1, 2, 4)), touched)


def test_donors_may_lie_beyond_the_rows_and_be_shared():
    x = patches()
    net, feed = designs.build(x), Feed((x,), (1,), np.repeat([[8], [9], [0]], 6, axis=1))
    route = shortcut(net, feed, SINGLES).route
    assert_walks_agree(route, torch_predictor(net), feed, SINGLES)


def test_units_that_overlap_are_declined():
    x, units = patches(), [*SINGLES, {0: Cells(np.array([0, 1]))}]
    feed = feed_of(x, draws=1)
    with pytest.raises(Unsupported, match="overlap"):
        shortcut(designs.build(x), feed, units).route.walk(feed, np.arange(9)[None], no_tick)


@pytest.mark.parametrize("framework", ["torch", "onnx"])
def test_shapley_values_and_sage_converge_to_enumeration(framework, tmp_path):
    x = patches(rows=12, channels=8, window=1)[..., 0, 0].copy()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).requires_grad_(False)
    net[0].weight[:, -1] = 0
    predict, y = torch_predictor(net), x[:, 0].astype(float)
    values, sage = (own[..., 0] for own in enumerated(predict, x, y))
    model = to_onnx(net, [x], tmp_path / "net.onnx") if framework == "onnx" else net
    result = pi.importance(model, x, pi.Shapley(draws=600), target=y, accelerate="always")
    assert result["route"].item() == "first_layer"
    found = result["attribution"].values[0]
    assert np.linalg.norm(found - values) < 0.02 * np.linalg.norm(values)
    found_sage = result["sage"].mean(["model", "draw", "point"]).values
    assert np.linalg.norm(found_sage - sage.mean(1)) < 0.02 * np.linalg.norm(sage.mean(1))
    np.testing.assert_allclose(found.sum(axis=0), (predict(x) - predict(x).mean())[:, 0], atol=1e-6)
    assert not found[-1].any()
