import copy

import numpy as np
import pytest
import torch
from torch import nn

import patchimp as pi
from tests.routes.first_layer import designs
from tests.routes.first_layer.harness import patches
from tests.routes.first_layer.test_architectures import REUSABLE, check

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


@pytest.fixture
def float32():
    """Where the reference is the CPU's answer to 1e-4."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("design", REUSABLE, ids=str)
def test_the_first_layer_is_reused(design, float32):
    assert check(design, "torch", None, device="cuda") == "first_layer"


@pytest.mark.parametrize("name", designs.MIXING)
def test_other_networks_are_still_swapped_on_the_device(name, float32):
    assert check({"before": [name]}, "torch", None, masks=True, device="cuda") == "device"


def editing_and_branching(x):
    return x.mul_(2) if x.max() < 50 else x


@pytest.mark.parametrize(
    ("first", "accelerate", "route"),
    [
        (nn.Identity(), True, "first_layer"),
        (nn.Identity(), False, "direct"),
        (designs.Net(editing_and_branching), True, "device"),
    ],
)
@pytest.mark.parametrize("lives_there", [False, True])
def test_a_run_matches_the_cpu_and_changes_nothing(first, accelerate, route, lives_there):
    x = patches(300, 32)
    wide = nn.Conv2d(32, 64, 3)
    wide.weight.data[:, 5] = 0
    net = designs.ready(
        nn.Sequential(first, wide, nn.ReLU(), nn.Conv2d(64, 64, 3), designs.head()), x
    )
    store = pi.from_arrays(x, target=net(torch.tensor(x)).detach().numpy().ravel())
    expected = pi.importance(net, store, accelerate=False)

    given = copy.deepcopy(net).cuda() if lives_there else net
    model = pi.Model(given, device=None if lives_there else "cuda")
    result = pi.importance(model, store, accelerate=accelerate)

    assert result["route"].item() == route
    spread = expected["prediction"].std().item()
    np.testing.assert_allclose(result["prediction"], expected["prediction"], atol=1e-2 * spread)
    assert (result["importance"].isel(feature=5) == 0).all()
    assert all(weight.is_cuda == lives_there for weight in given.parameters())
    assert torch.backends.cudnn.allow_tf32
