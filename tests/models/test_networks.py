"""PyTorch and ONNX models predict as they would for their user, wherever they are sent."""

import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import patchimp as pi
from patchimp._models.adapters import adapt
from tests.reference import Shortcut
from tests.routes.first_layer.designs import Net, conv, head, ready
from tests.routes.first_layer.harness import (
    assert_agrees,
    feed_of,
    patches,
    read,
    shortcut,
    to_onnx,
    torch_predictor,
    usual_swaps,
)
from tests.torchscript import jit

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

X = patches()


def network(seed=0):
    torch.manual_seed(seed)
    return ready(nn.Sequential(conv(), nn.BatchNorm2d(4), nn.Dropout(), head()), X)


def travelled(adapter):
    return pickle.loads(cloudpickle.dumps(adapter))


def with_weights_beside(net, path):
    model = onnx.load(to_onnx(net, [X], path))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def from_torchscript_file(net, path):
    jit().script(net).save(path.with_suffix(".pt"))
    return jit().load(path.with_suffix(".pt"))


FORMS = {
    "TorchScript file": from_torchscript_file,
    "eager": lambda net, path: net,
    "float64": lambda net, path: net.double(),
    "scripted": lambda net, path: jit().script(net),
    "compiled": lambda net, path: torch.compile(net),
    "partly scripted": lambda net, path: nn.Sequential(jit().script(net)),
    "exported": lambda net, path: torch.export.export(net, (torch.tensor(X[:4]),)),
    "exported module": lambda net, path: torch.export.export(net, (torch.tensor(X[:1]),)).module(),
    "file": lambda net, path: str(to_onnx(net, [X], path)),
    "fixed batch": lambda net, path: to_onnx(net, [X], path, free_batch=False),
    "weights beside": with_weights_beside,
    "proto": lambda net, path: onnx.load(to_onnx(net, [X], path)),
    "session": lambda net, path: onnxruntime.InferenceSession(to_onnx(net, [X], path)),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_predicts_alike_here_and_where_its_files_are_not(form, tmp_path):
    expected = torch_predictor(network())(X)
    adapter = adapt(FORMS[form](network(), tmp_path / "net.onnx"), None, {})
    (tmp_path / "weights").unlink(missing_ok=True)
    other = adapt(FORMS[form](network(1), tmp_path / "net.onnx"), None, {})
    for file in tmp_path.iterdir():
        file.unlink()
    for each in (adapter, travelled(adapter)):
        np.testing.assert_allclose(each(X.astype(float)), expected, atol=1e-6)
        np.testing.assert_allclose(each(X[:1]), expected[:1], atol=1e-6)
        assert each.weights_digest() == adapter.weights_digest() != other.weights_digest()


class Remembering(nn.Module):
    """Passes a value through its own state, which another thread could replace."""

    def __init__(self, by_hook):
        super().__init__()
        self.net = network()
        if by_hook:
            self.net.register_forward_hook(lambda *call: setattr(self, "kept", call[2]))
        self.by_hook = by_hook

    def forward(self, x, factor=1):
        output = self.net(x)
        self.kept = self.kept if self.by_hook else output
        time.sleep(0.001)
        return self.kept * factor


def uncopyable():
    net = Remembering(by_hook=False)
    net.lock = threading.Lock()
    return net


@pytest.mark.parametrize(
    "make", [lambda: Remembering(False), lambda: Remembering(True), uncopyable]
)
def test_threads_share_a_module_in_training_mode_and_leave_it_as_it_was(make):
    net = make().train()
    net.net[3].eval()
    modes, state = [part.training for part in net.modules()], copy.deepcopy(net.state_dict())
    adapter = adapt(net, None, {"factor": 2})
    with ThreadPoolExecutor(4) as threads:
        found = np.concatenate(list(threads.map(adapter, X[:, None])))
    np.testing.assert_allclose(found, 2 * torch_predictor(network())(X), atol=1e-6)
    assert [part.training for part in net.modules()] == modes
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)


def test_a_module_that_kept_a_tensor_from_training_travels():
    net = Remembering(by_hook=False)
    expected = net(torch.tensor(X)).detach()
    np.testing.assert_allclose(travelled(adapt(net, None, {}))(X), expected, atol=1e-6)


def test_a_session_outlives_its_file_being_written_over(tmp_path):
    session = onnxruntime.InferenceSession(to_onnx(network(), [X], tmp_path / "fold.onnx"))
    to_onnx(network(1), [X], tmp_path / "fold.onnx")
    adapter = adapt(session, None, {})
    for _ in range(2):
        np.testing.assert_allclose(adapter(X), torch_predictor(network())(X), atol=1e-6)
    with pytest.raises(pi.PatchimpError, match="file is gone or has changed"):
        travelled(adapter)


@pytest.mark.parametrize(
    "first", [nn.GroupNorm(2, 8), Net(lambda x: x.mul_(2) if x.max() < 50 else x)]
)
def test_the_route_that_swaps_on_a_gpu_gives_the_same_on_the_cpu(first):
    net, block, swaps = nn.Sequential(first, network()).eval(), feed_of(X), usual_swaps(masks=True)
    adapter = adapt(net, None, {})
    adapter.on_gpu = True
    route = Shortcut.of(adapter, block, swaps, read, None, np.inf)
    assert route.name == "device"
    assert_agrees(route, torch_predictor(net), block, swaps)


def model_of(nodes, inputs, outputs):
    values = [helper.make_tensor_value_info(*each) for each in inputs]
    graph = helper.make_graph(nodes, "test", values, [onnx.ValueInfoProto(name=o) for o in outputs])
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=versions, ir_version=8)


@pytest.mark.parametrize("by_label", [False, True])
def test_a_classifier_gives_its_probabilities_and_its_classes(by_label):
    options = {"domain": "ai.onnx.ml", "classlabels_strings": ["sand", "clay"]}
    weights = {"coefficients": [1.0, -1.0], "intercepts": [0.0, 0.0], "post_transform": "SOFTMAX"}
    nodes = [helper.make_node("LinearClassifier", ["x"], ["label", "p"], **options, **weights)]
    nodes += [helper.make_node("ZipMap", ["p"], ["map"], **options)]
    model = model_of(
        nodes, [("x", TensorProto.FLOAT, [None, 1])], ["label", "map" if by_label else "p"]
    )
    adapter, x = adapt(model, None, {}), X[:, 0, 0, :1]
    assert (adapter.classes(), adapter.layout) == (["sand", "clay"], "table")
    np.testing.assert_allclose(adapter(x), 1 / (1 + np.exp(np.hstack([-2 * x, 2 * x]))), atol=1e-6)


def test_integer_inputs_are_cast_only_where_nothing_is_lost():
    cast = helper.make_node("Cast", ["code"], ["y"], to=TensorProto.FLOAT)
    adapter = adapt(model_of([cast], [("code", TensorProto.INT64, [None])], ["y"]), None, {})
    assert adapter(np.float32([[3], [5]])).tolist() == [3, 5]
    with pytest.raises(pi.PatchimpError, match="'code' takes int64"):
        adapter(np.float32([[0.4]]))


@pytest.mark.parametrize("window", [7, 8])
def test_an_onnx_model_tells_its_layout(window, tmp_path):
    x = patches(window=window)
    net = ready(nn.Sequential(conv(), head()), x)
    last = Net(lambda net, x: net(x.permute(0, 3, 1, 2)), net)
    path = tmp_path / "net.onnx"
    assert adapt(to_onnx(net, [x], path), None, {}).layout == "channels_first"
    assert adapt(to_onnx(last, [np.moveaxis(x, 1, -1)], path), None, {}).layout == "channels_last"


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return -self.net(x) if bool(x.max() > 50) else self.net(x)


def test_an_onnx_model_with_a_branch_runs_direct(tmp_path):
    path = to_onnx(jit().script(Branching()), [X], tmp_path / "net.onnx")
    assert shortcut(path, feed_of(X), usual_swaps()) is None


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="PyTorch 2.5's exported programs run direct")
@pytest.mark.parametrize("as_onnx", [False, True])
def test_a_batch_of_one_is_widened_only_where_rows_stay_apart(as_onnx):
    def saved(net):
        program = torch.export.export(net, (torch.tensor(X[:1]),))
        return torch.onnx.export(program, verbose=False).model_proto if as_onnx else program

    block, swaps = feed_of(X), usual_swaps()
    assert_agrees(
        shortcut(saved(network()), block, swaps), torch_predictor(network()), block, swaps
    )
    gated = Net(lambda net, x: net(x) * (x.max() < 50), network()).eval()
    assert shortcut(saved(gated), block, swaps) is None


def test_what_cannot_predict_is_named_clearly(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    (tmp_path / "empty.onnx").touch()
    for predictor, device, message in [
        (tmp_path / "absent.onnx", None, "Cannot read the ONNX model .*absent"),
        (tmp_path / "text.onnx", None, "Cannot read the ONNX model .*text"),
        (tmp_path / "empty.onnx", None, "cannot load this model"),
        (torch.zeros(3), None, "Pass a torch.nn.Module"),
        (network(), "cdua", "cannot use device='cdua'"),
        (network(), "cuda:99", "cannot use device='cuda:99'"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            adapt(predictor, device, {})
    with pytest.raises(pi.PatchimpError, match=r"shaped \(8, 7, 7\) but was given \(8, 5, 5\)"):
        adapt(to_onnx(network(), [X], tmp_path / "net.onnx"), None, {})(patches(window=5))
