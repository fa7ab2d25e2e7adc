"""A recording must never stand for a module that could do something else on other rows."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

from patchimp._inputs.pool import Cells, Feed
from patchimp._models.adapters import adapt
from patchimp._routes.choice import find_shortcut
from patchimp._routes.route import Unsupported, Workload
from tests.routes.first_layer import designs
from tests.routes.first_layer.designs import Net, conv, head, ready
from tests.routes.first_layer.harness import (
    RARE_ROW,
    assert_agrees,
    feed_of,
    patches,
    read,
    shortcut,
    torch_predictor,
    usual_swaps,
)
from tests.torchscript import jit

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|padding='same')")


def body():
    torch.manual_seed(0)
    return nn.Sequential(conv(padding=1), nn.BatchNorm2d(4), nn.ReLU(), head())


def clip_through_a_view(x):
    y = x * 1
    y[:, 4].clamp_(max=50)
    return y


def clip_in_numpy(x):
    x.numpy().clip(max=50, out=x.numpy())
    return x


def clip_by_assigning_data(x):
    x.data = x.clamp(max=50)
    return x


def clip_into_a_slice(x):
    clipped = torch.zeros(x.shape)
    clipped[:, :] = x.clamp(max=50)
    return clipped


def clip_into_a_buffer(x, buffer=torch.zeros(1)):  # noqa: B008
    buffer.copy_((x > 50).any())
    return x * (1 - buffer)


def clip_if_numpy_can(x):
    try:
        return x.clamp(max=50) if x.numpy().max() > 50 else x
    except Exception:
        return x


def clip_if_it_can(x):
    try:
        return x.clamp(max=50) if x.max() > 50 else x
    except Exception:
        return x


def clip_in_a_thread(x):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(x.clamp, max=50).result()


# Each changes only inputs above 50, of which the rows that are recorded have none.
ESCAPES = {
    "bool": lambda x: x.clamp(max=50) if (x > 50).any() else x,
    "item": lambda x: x.clamp(max=max(50, min(x.max().item(), 50))),
    "tolist": lambda x: x.clamp(max=50) if max(x.flatten().tolist()) > 50 else x,
    "numpy": lambda x: x.clamp(max=50) if x.numpy().max() > 50 else x,
    "asarray": lambda x: x.clamp(max=50) if np.asarray(x).max() > 50 else x,
    "dlpack": lambda x: x.clamp(max=50) if np.from_dlpack(x).max() > 50 else x,
    "equal": lambda x: x if torch.equal(x, x.clamp(max=50)) else x.clamp(max=50),
    "mask's length": lambda x: x.clamp(max=50) if len(x[x > 50]) else x,
    "nonzero": lambda x: x.clamp(max=50) if (x > 50).nonzero().numel() else x,
    "where": lambda x: x.clamp(max=50) if len(torch.where(x > 50)[0]) else x,
    "new tensor": lambda x: x * torch.tensor([(x <= 50).all().float()]),
    "view": clip_through_a_view,
    "shared memory": clip_in_numpy,
    "data": clip_by_assigning_data,
    "slice": clip_into_a_slice,
    "buffer": clip_into_a_buffer,
    "caught": clip_if_it_can,
    "caught in numpy": clip_if_numpy_can,
    "thread": clip_in_a_thread,
}

BATCH_DEPENDENT = {
    "branch": lambda x: x * 2 if len(x) > 4 else x,
    "factor": lambda x: x * (len(x) / (len(x) + 1e-9)),
    "filled": lambda x: x * torch.full((len(x), 1, 1, 1), len(x)),
    "noise": lambda x: x + 1e-9 * torch.randn(x.shape),
    "chunks": lambda x: torch.cat([part * 1 for part in x.split(6)]),
}


@pytest.mark.parametrize("step", ESCAPES | BATCH_DEPENDENT)
def test_what_a_recording_could_miss_is_declined_with_a_reason(step):
    x = patches()
    net = ready(nn.Sequential(Net((ESCAPES | BATCH_DEPENDENT)[step]), body()), x)
    workload = Workload(feed_of(x).subset(np.arange(3)), usual_swaps(), read, None, np.inf)
    with pytest.raises(Unsupported, match=r"\w+ \w+"):
        find_shortcut(adapt(net, None, {}), workload)


class Branching(nn.Module):
    def __init__(self, by_list: bool):
        super().__init__()
        self.by_list, self.body = by_list, ready(body(), patches())

    def forward(self, x):
        if self.by_list:
            values: list[float] = x.flatten().tolist()
            return self.body(x) * (-1 if max(values) > 50 else 1)
        return -self.body(x) if bool(x.max() > 50) else self.body(x)


@pytest.mark.parametrize("by_list", [False, True])
def test_branches_in_torchscript_are_declined(by_list):
    assert shortcut(jit().script(Branching(by_list)), feed_of(patches()), usual_swaps()) is None


def hooked():
    net = body()
    net[0].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    net[0].register_forward_hook(lambda _, inputs, output: output + inputs[0][:, :4])
    return net


def weight_normed():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 4, 3)), head())


class Flagged(nn.Module):
    """Reads a buffer in Python, which is no data."""

    def __init__(self):
        super().__init__()
        self.body = body()
        self.register_buffer("factor", torch.tensor(2.0))

    def forward(self, x):
        self.last_output = self.body(x * self.factor.item())
        return self.last_output.squeeze()


def recurrent():
    def forward(first, memory, last, x):
        return last(memory(first(x).flatten(2).transpose(1, 2))[0][:, -1])

    return Net(forward, conv(), nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 2))


def transformer():
    def forward(first, encoder, x):
        tokens = first(x).flatten(2).transpose(1, 2)
        return encoder(torch.cat([torch.ones(1, 1, 4).expand(len(x), -1, -1), tokens], 1))[:, 0]

    return Net(forward, conv(stride=2), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))


def accumulating():
    def forward(body, x):
        total = torch.zeros(len(x), 1)
        total += body(x)
        return total.unsqueeze_(1)

    return Net(forward, body())


def picking_by_row():
    def forward(first, x):
        scores, rows = first(x).flatten(1), torch.arange(len(x))
        return scores[rows, scores[:, :2].argmax(1)] + scores.flatten()[100 * rows + 3]

    return Net(forward, conv())


def with_a_learnt_query():
    def forward(body, dense, x):
        return body(x) + dense(designs.GAINS.view(1, -1).expand(len(x), -1))

    return Net(forward, body(), nn.Sequential(nn.Linear(8, 300), nn.GELU(), nn.Linear(300, 2)))


def reusing_constants():
    """Views a constant like its data, reads one in Python, and edits one between two uses."""

    def forward(first, last, x):
        y, gains = first(x), torch.linspace(1, 2, 5)
        scaled = y * gains.expand_as(y) * designs.GAINS.type_as(y) * gains.tolist()[1]
        gains += 1
        return last(scaled + gains * designs.GAINS)

    return Net(forward, nn.Conv2d(8, 8, 3), head())


def with_named_heads():
    return Net(lambda body, x: {"sand": (y := body(x)), "clay": 1 - y, "again": y}, body())


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        hooked,
        weight_normed,
        Flagged,
        recurrent,
        transformer,
        accumulating,
        picking_by_row,
        with_a_learnt_query,
        reusing_constants,
        with_named_heads,
    ],
)
@pytest.mark.parametrize("batch_size", [None, 1])
def test_less_usual_modules_take_the_shortcut(make, batch_size):
    feed, swaps = feed_of(patches()), usual_swaps()
    net = ready(make(), *feed.arguments)
    route = shortcut(net, feed, swaps, batch_size=batch_size)
    assert_agrees(route, torch_predictor(net), feed, swaps)


class Sized(nn.Module):
    """Asks for its batch size, and makes tensors of that size."""

    def __init__(self):
        super().__init__()
        self.first, self.memory = nn.Conv2d(8, 4, 3), nn.LSTM(4, 5, batch_first=True)
        self.token = nn.Parameter(torch.rand(1, 1, 4))

    def forward(self, x):
        tokens = self.first(x).view(x.size(0), 4, -1).transpose(1, 2)
        return self.memory(torch.cat([tokens, self.token.expand(x.size(0), -1, -1)], 1))[0][:, -1]


def test_torchscript_may_make_constants_of_the_batch_size():
    net, feed, swaps = Sized().eval(), feed_of(patches()), usual_swaps()
    route = shortcut(jit().script(net), feed, swaps)
    assert_agrees(route, torch_predictor(net), feed, swaps)


def test_a_hook_is_left_with_ordinary_tensors():
    net, kept = ready(body(), patches()), []
    net[0].register_forward_hook(lambda _, inputs, output: kept.append(output))
    assert shortcut(net, feed_of(patches()), usual_swaps())
    assert kept
    for output in kept:
        assert type(output) is torch.Tensor
        assert np.isfinite(output.numpy()).all()


def traced(net, example):
    return jit().trace(net, example)


def frozen(net, _):
    return jit().freeze(jit().script(net))


def exported(net, example):
    return torch.export.export(net, example, dynamic_shapes=[{0: torch.export.Dim("rows")}])


@pytest.mark.parametrize(
    "save",
    [lambda net, _: jit().script(net), traced, frozen, exported, torch.export.export],
)
def test_saved_modules_take_the_shortcut_and_travel(save):
    if save in (exported, torch.export.export) and torch.__version__ < "2.6":
        pytest.skip("PyTorch 2.5's exported programs run direct")
    feed, swaps = feed_of(patches()), usual_swaps()
    net = ready(body(), *feed.arguments)
    route = shortcut(save(net, (torch.tensor(patches(4)),)), feed, swaps)
    assert_agrees(pickle.loads(cloudpickle.dumps(route)), torch_predictor(net), feed, swaps)


def test_one_feature_enters_two_windows_and_a_table_beside_a_series():
    def forward(small, large, series, table, last, *inputs):
        branches = zip((small, large, series, table), inputs, strict=True)
        return last(torch.cat([layer(x).relu().flatten(1) for layer, x in branches], 1))

    x, rng = patches(), np.random.default_rng(1)
    arguments = x[:, :, 2:5, 2:5], x, rng.random((10, 4, 12), np.float32), x[:, :5, 3, 3]
    layers = conv(), conv(), nn.Conv1d(4, 3, 3), nn.Linear(5, 3), head()
    net, feed = ready(Net(forward, *layers), *arguments), feed_of(*arguments)
    one = Cells(np.array([1]))
    swaps = [{0: one, 1: one, 3: one}, {2: one}, {3: Cells(np.array([0, 4]))}, {1: one}]
    assert_agrees(shortcut(net, feed, swaps), torch_predictor(net), feed, swaps)


@pytest.mark.parametrize("code", [-9999, -3e38, np.inf, np.nan])
@pytest.mark.parametrize("in_sample", [False, True])
def test_rows_that_give_or_take_a_nodata_code_are_declined(code, in_sample):
    x = patches()
    net = designs.build(x, first="residual")
    x[RARE_ROW, 1, 3, 3] = code
    feed, swaps = feed_of(x), usual_swaps()
    route = shortcut(net, feed, swaps, sample=slice(None if in_sample else 3))
    baseline, swapped = assert_agrees(route, torch_predictor(net), feed, swaps, declines=True)
    declined = np.isin(np.arange(feed.size), [RARE_ROW - 2, RARE_ROW - 1, RARE_ROW])
    assert (np.isnan(baseline[:, 0]) == declined).all()
    assert (np.isnan(swapped[..., 0]) == declined).all()


def test_a_nodata_code_in_most_rows_sends_the_whole_model_direct():
    x = patches()
    net = designs.build(x)
    x[1:, 1, 0, 0] = -9999
    assert shortcut(net, feed_of(x), usual_swaps()) is None


def test_input_scaling_keeps_its_digits_and_its_padding():
    x = patches() + np.float32(1e5)
    net = ready(nn.Sequential(Net(lambda x: x - 1e5), nn.BatchNorm2d(8), body()), x)
    feed, swaps = feed_of(x), usual_swaps()
    assert_agrees(shortcut(net, feed, swaps), torch_predictor(net), feed, swaps)


@pytest.mark.parametrize("batch_size", [None, 3, 25])
@pytest.mark.parametrize("rows", [2, 11, 37])
def test_a_swap_that_changes_nothing_gives_the_baseline_to_the_last_bit(rows, batch_size):
    x = patches(rows)
    net = designs.build(x, first="residual", later="wide")
    main, _, skip = net.layers[0][0].layers
    main.weight.data[:, 4:] = skip.weight.data[:, 4:] = 0
    swaps = [{0: Cells(np.array(group))} for group in ([0], [4], [5, 6], [4, 5, 6, 7])]
    feed = feed_of(x, draws=5)
    route = shortcut(net, feed, swaps, batch_size=batch_size)
    baseline, swapped = route.predict(feed, lambda _: None)
    assert (swapped[1:] == baseline).all()
    assert (swapped[0] != baseline).any()


def test_one_row_can_donate_to_all_and_nothing_is_edited():
    x = patches()
    x.flags.writeable = False
    net, swaps = designs.build(x, before=["in place"]), usual_swaps()
    feed, ticks = Feed((x,), (1,), np.full((1, 9), 9)), []
    found = shortcut(net, feed, swaps).predict(feed, ticks.append)
    filled = x[:9].copy()
    filled[:, 0] = x[9, 0]
    np.testing.assert_allclose(found.swapped[0, 0], torch_predictor(net)(filled), atol=1e-6)
    assert sum(ticks) == 9 * len(swaps)
    assert (x == patches()).all()
