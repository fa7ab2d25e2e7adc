"""Whatever the architecture, a shortcut agrees with a naive loop or declines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.routes.first_layer import designs
from tests.routes.first_layer.harness import (
    RARE_ROW,
    assert_agrees,
    feed_of,
    patches,
    shortcut,
    to_onnx,
    torch_predictor,
    usual_swaps,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using padding='same'")]

REUSABLE = [
    *({"before": [name], "first": "residual"} for name in designs.SEPARATE | designs.SPATIAL),
    *({"first": name} for name in designs.FIRST),
    *({"later": name} for name in designs.LATER),
    *({"bypass": name} for name in designs.BYPASSES),
]


def check(design, framework, folder, masks=False, batch_size=None, device=None):
    """The route's name, once its predictions are known to be right; None if it declines."""
    x = patches()
    if design.get("bypass") == "rare gate":
        x[RARE_ROW, 4, 0, 0] = 51
    net = designs.build(x, **design)
    model = to_onnx(net, [x], folder / "net.onnx") if framework == "onnx" else net
    feed, swaps = feed_of(x), usual_swaps(masks)
    route = shortcut(model, feed, swaps, device, batch_size)
    if route is not None:
        assert_agrees(
            route, torch_predictor(net), feed, swaps, declines=design.get("bypass") == "rare gate"
        )
    return route and route.name


@pytest.fixture(scope="module", params=["torch", "onnx"])
def framework(request):
    return request.param


@pytest.mark.parametrize("design", REUSABLE, ids=str)
def test_ordinary_networks_take_the_shortcut(design, framework, tmp_path):
    masks = not designs.SPATIAL.keys() & design.get("before", [])
    assert check(design, framework, tmp_path, masks) == "first_layer"


@pytest.mark.parametrize("name", designs.MIXING)
def test_channels_mixed_before_the_first_layer_are_declined(name, framework, tmp_path):
    assert check({"before": [name]}, framework, tmp_path) is None


@pytest.mark.parametrize("name", designs.SPATIAL)
def test_cells_mixed_before_the_first_layer_are_declined_for_masks(name, framework, tmp_path):
    assert check({"before": [name]}, framework, tmp_path, masks=True) is None


@settings(max_examples=60)
@given(design=designs.designs(), masks=st.booleans(), batch_size=st.sampled_from([None, 1, 7]))
def test_generated_networks_agree_or_decline(
    design, masks, batch_size, framework, tmp_path_factory
):
    name = check(design, framework, tmp_path_factory.getbasetemp(), masks, batch_size)
    assert name == "first_layer" or not designs.SEPARATE.keys() >= {*design["before"]}
