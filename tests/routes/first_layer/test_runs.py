"""Whole runs give the same by the shortcut as directly."""

import numpy as np
import pytest
import torch
from torch import nn

import patchimp as pi
from tests.reference import naive_predictions
from tests.routes.first_layer.designs import Net, head, ready, residual
from tests.routes.first_layer.harness import patches, to_onnx, torch_predictor

pytestmark = pytest.mark.slow

UNUSED = 5


def network(x):
    def forward(small, large, last, near, far, depth):
        parts = small(near).flatten(1), large(far).relu().mean((2, 3)), depth
        return last(torch.cat(parts, 1))

    torch.manual_seed(0)
    arguments = x[:, :, 2:5, 2:5], x, x[:, :1, 0, 0]
    net = ready(Net(forward, residual(padding=1), residual(padding=1), head()), *arguments)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data[:, UNUSED] = 0
    return net, arguments


@pytest.mark.parametrize(
    "method",
    [
        pi.Permutation(draws=3),
        pi.Permutation(fill="mean"),
        pi.Context(draws=2),
        pi.Context(draws=2, per_feature=True),
        pi.Context(draws=2, by="window"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:One row decides")
@pytest.mark.parametrize("framework", ["torch", "onnx"])
def test_every_method_agrees_with_direct_prediction(method, framework, tmp_path):
    x = patches(90)
    x[60, 1, 3, 3] = -9999
    net, arguments = network(x)
    store = pi.from_arrays(x, target=torch_predictor(net)(*arguments).ravel())
    store["depth"] = "point", arguments[2][:, 0]
    predictor = to_onnx(net, arguments, tmp_path / "net.onnx") if framework == "onnx" else net
    model = pi.Model(predictor, pi.Inputs([3, 7, "depth"]), train=np.arange(90) < 20)

    fast, direct = (
        pi.importance(model, store, method, accelerate=each) for each in ("always", False)
    )

    assert (fast["route"].item(), direct["route"].item()) == ("first_layer", "direct")
    np.testing.assert_allclose(fast["prediction"], direct["prediction"], atol=1e-5)
    if isinstance(method, pi.Permutation):
        assert (fast["importance"].isel(feature=UNUSED) == 0).all()


@pytest.fixture
def timm():
    try:
        return pytest.importorskip("timm")
    except RuntimeError:
        # Beside a CPU build of PyTorch, torchvision's compiled operators do not load, and its
        # import then trips on these two. timm's classifiers use none of them.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        return pytest.importorskip("timm")


def test_a_timm_resnet_with_many_channels_takes_the_shortcut(timm):
    net = timm.create_model("resnet18", in_chans=24, num_classes=1).eval()
    x, predict = patches(12, 24, 16), torch_predictor(net)
    store = pi.from_arrays(x, target=predict(x).ravel())
    found = pi.permutation_importance(net, store, draws=1, accelerate="always")
    assert found["route"].item() == "first_layer"
    wanted, _ = naive_predictions(lambda own: predict(own["patches"].values)[:, 0], store, found)
    np.testing.assert_allclose(found["prediction"][0], wanted, atol=1e-3 * wanted.std())
