"""What changes on a GPU, played on the CPU: it rounds more, and threads take turns on it."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import patchimp as pi
from patchimp._models.adapters import adapt

torch = pytest.importorskip("torch")

from patchimp._models.adapters import torch_device  # noqa: E402
from patchimp._models.adapters.torch import TorchAdapter  # noqa: E402
from patchimp._routes.first_layer.torch.network import TorchNetwork  # noqa: E402

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((40, 8, 3, 3), np.float32)
TF32, FAULT = 2.6e-3, 0.02  # of the predictions' spread: the most and the least that were seen
CASES = pytest.mark.parametrize(
    ("coarse", "error", "accepted"),
    [(True, TF32, True), (True, FAULT, False), (False, TF32, False)],
)


@pytest.fixture
def net(coarse, monkeypatch):
    monkeypatch.setattr(
        TorchAdapter, "rounds_coarsely", property(lambda _: coarse, lambda *_: None)
    )
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(72, 1))


def outputs_and_store(net):
    outputs = net(torch.tensor(X)).detach().numpy().ravel()
    return outputs, pi.from_arrays(X, target=outputs)


def outcome(accepted, message):
    return nullcontext() if accepted else pytest.raises(pi.PatchimpError, match=message)


def shift_predictions(monkeypatch, shift):
    predict = TorchAdapter.__call__
    monkeypatch.setattr(TorchAdapter, "__call__", lambda *given: predict(*given) + shift())


@CASES
def test_expected(net, error, accepted):
    outputs, store = outputs_and_store(net)
    with outcome(accepted, "does not reproduce"):
        pi.importance(pi.Model(net, expected=outputs + error * outputs.std()), store)


@CASES
def test_repeatability(net, error, accepted, monkeypatch):
    outputs, store = outputs_and_store(net)
    first = iter([error * outputs.std()])
    shift_predictions(monkeypatch, lambda: next(first, 0))
    with outcome(accepted, "not deterministic"):
        pi.importance(net, store)


@CASES
def test_the_check_of_the_shortcut(net, error, accepted, monkeypatch):
    outputs, store = outputs_and_store(net)
    monkeypatch.setattr(TorchNetwork, "assemble", lambda _, made: made[0] + error * outputs.std())
    assert pi.importance(net, store)["route"].item() == ("first_layer" if accepted else "direct")


@CASES
def test_a_run_is_known_again(net, error, accepted, monkeypatch, tmp_path):
    outputs, store = outputs_and_store(net)
    pi.importance(net, store, out=tmp_path / "result.zarr")
    shift_predictions(monkeypatch, lambda: error * outputs.std())
    with outcome(accepted, "the predictions of model"):
        pi.importance(net, store, out=tmp_path / "result.zarr")


@pytest.mark.parametrize(
    "work",
    [
        lambda adapter: adapt(adapter.predictor, "meta", {}),
        lambda adapter: adapter(X),
        TorchAdapter.weights_digest,
        pickle.dumps,
    ],
)
def test_work_on_another_device_waits_for_its_turn(work):
    adapter = adapt(torch.nn.Linear(3, 1), "meta", {})
    with ThreadPoolExecutor(1) as thread:
        with torch_device.turn_on(torch.device("meta")):
            waiting = thread.submit(work, adapter)
            with pytest.raises(TimeoutError):
                waiting.exception(timeout=0.1)
        waiting.exception()  # that device holds no data, so some of these fail
