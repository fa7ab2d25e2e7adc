"""Models that take a dict, a series, patches over time or class codes, against the naive loop."""

import pickle
import warnings

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

import patchimp as pi
from patchimp._models.adapters import adapt
from tests.cli.test_command_line import patchimp
from tests.inputs.test_shapes import mixed, over_time
from tests.models.support import assert_naive, torch_numpy
from tests.reference import naive_predictions
from tests.routes.first_layer.designs import Net
from tests.torchscript import jit

pytestmark = pytest.mark.filterwarnings("ignore:.*shows no skill")

STORE = mixed(24)
STORE["weather"] = (STORE["weather"] - STORE["weather"].mean("point")) / 50
# Not in the order that any of the networks declares them in.
PARTS = {"series": "weather", "image": 5, "codes": "cover"}


class CnnLstm(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cnn = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten())
        self.lstm, self.embedding = nn.LSTM(2, 3, batch_first=True), nn.Embedding(7, 2)
        self.head = nn.Linear(36 + 3 + 50, 1)

    def forward(self, image, series, codes):
        parts = self.cnn(image), self.lstm(series)[0][:, -1], self.embedding(codes).flatten(1)
        return self.head(torch.cat(parts, 1))[:, 0]


class TakesDict(CnnLstm):
    def forward(self, batch: dict[str, torch.Tensor]):
        series = self.lstm(batch["series"])[0][:, -1]
        parts = self.cnn(batch["image"]), series, self.embedding(batch["codes"]).flatten(1)
        return self.head(torch.cat(parts, 1))[:, 0]


def arrays(store):
    return store["patches"].values, store["weather"].values, store["cover"].values.astype(int)


def example():
    return dict(zip(["image", "series", "codes"], map(torch.tensor, arrays(STORE)), strict=True))


def as_onnx(path):
    names = list(example())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            CnnLstm(), tuple(example().values()), path, input_names=names, dynamo=False,
            dynamic_axes={name: {0: "rows"} for name in names},
        )  # fmt: skip
    return path


FORMS = {
    "dict": lambda path: TakesDict(),
    "keywords": lambda path: CnnLstm(),
    "scripted": lambda path: jit().script(TakesDict()),
    "exported": lambda path: torch.export.export(TakesDict(), (example(),)),
    "onnx": as_onnx,
    "function": lambda path: lambda batch: TakesDict()({k: torch.tensor(batch[k]) for k in batch}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("form", FORMS)
def test_a_cnn_lstm_with_an_embedding_takes_its_parts_by_name(form, tmp_path):
    model, net = pi.Model(FORMS[form](tmp_path / "net.onnx"), pi.Inputs(PARTS)), CnnLstm()
    # An exported LSTM cannot be replayed, however it gets its inputs.
    route = "direct" if form in ("exported", "function") else "first_layer"
    result = assert_naive(model, STORE, lambda s: torch_numpy(net, *arrays(s)), route)
    assert list(result["feature"]) == ["rain", "heat", "a", "b", "c", "cover"]


@pytest.mark.parametrize("form", ["dict", "list", "subclass"])
def test_keras_takes_its_parts_by_name(form):
    import keras
    from keras import layers

    cnn, embedding = layers.Conv2D(4, 5), layers.Embedding(7, 2)
    flat, head = layers.Flatten(), layers.Dense(1)

    def forward(image, series, codes):
        parts = flat(cnn(image)), flat(series), flat(embedding(codes))
        return head(keras.ops.tanh(keras.ops.concatenate(parts, axis=1)))

    def predict(store):
        image, *others = arrays(store)
        return np.asarray(forward(np.moveaxis(image, 1, -1), *others))[:, 0]

    class Subclass(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [cnn, embedding, flat, head]

        def call(self, batch):
            return forward(**batch)

    inputs = pi.Inputs(PARTS, layout="channels_last")
    if form == "subclass":
        net = Subclass()
        net(inputs.arrays(STORE))
    else:
        shapes = {"image": (5, 5, 3), "series": (6, 2), "codes": (5, 5)}
        given = {
            name: keras.Input(shape, dtype="int32" if name == "codes" else None, name=name)
            for name, shape in shapes.items()
        }
        net = keras.Model(given if form == "dict" else list(given.values()), forward(**given))
    assert_naive(
        pi.Model(net, inputs), STORE, predict, "first_layer", features=["heat", "b", "cover"]
    )


def test_names_travel_to_workers_and_wrong_ones_are_refused(tmp_path):
    given = pi.Inputs(PARTS).arrays(STORE)
    adapter = adapt(FORMS["exported"](None), None, {})
    adapter.name_inputs(list(given))
    found = pickle.loads(cloudpickle.dumps(adapter))(*given.values())
    np.testing.assert_allclose(found, torch_numpy(CnnLstm(), *arrays(STORE)), atol=1e-6)
    inputs = pi.Inputs({"img": 5, "series": "weather", "codes": "cover"})
    with pytest.raises(pi.PatchimpError, match="inputs are called 'image', 'series', 'codes'"):
        pi.importance(pi.Model(as_onnx(tmp_path / "net.onnx"), inputs), STORE)


@pytest.mark.parametrize("as_module", [False, True])
def test_an_exported_dict_keeps_keys_that_its_graph_respells(as_module):
    class Difference(nn.Module):
        def forward(self, batch):
            return batch["Small-3"] - 2 * batch["small"]

    example = {"small": torch.ones(4, 1), "Small-3": torch.zeros(4, 1)}
    program = torch.export.export(Difference(), (example,))
    adapter = adapt(program.module() if as_module else program, None, {})
    adapter.name_inputs(["Small-3", "small"])
    ones = np.ones((4, 1), np.float32)
    np.testing.assert_array_equal(adapter(7 * ones, ones), 5 * ones)


def conv3d():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(3 * 3 * 4, 1))


def test_a_window_of_patches_over_time():
    net = conv3d()
    assert_naive(
        pi.Model(net, pi.Inputs([3])),
        over_time(24),
        lambda s: torch_numpy(net, s["patches"][..., 1:4, 1:4])[:, 0],
        "first_layer",
    )


def test_keras_gets_patches_over_time_with_channels_last():
    import keras

    layers = keras.layers.Conv3D(3, 2), keras.layers.Flatten(), keras.layers.Dense(1)
    net = keras.Sequential([keras.Input((4, 5, 5, 2)), *layers])

    def predict(store):
        return np.asarray(net(np.moveaxis(store["patches"].values, 1, -1)))[:, 0]

    assert_naive(pi.Model(net), over_time(24), predict, "first_layer")


@pytest.mark.parametrize("accelerate", ["always", False])
@pytest.mark.parametrize("array", ["patches", "by date", "cover", "height"])
def test_rings_are_in_space(array, accelerate):
    if array in ("cover", "height"):
        store = STORE.assign(height=STORE["cover"].astype("float32"))
        values, part = store[array].values, array
        net = Net(lambda head, x: head(x.flatten(1) / 7)[:, 0], nn.Linear(25, 1))
    else:
        store, part = over_time(24), "patches"
        values, first = store["patches"].values, nn.Conv3d(2, 3, 2)
        if array == "by date":  # as networks for satellite series take them
            values, first, part = values.swapaxes(1, 2), nn.Conv3d(4, 3, 2), "series"
            store["series"] = (("point", "date", "band", "row", "col"), values)
        net = nn.Sequential(first, nn.Tanh(), nn.Flatten(), nn.LazyLinear(1), nn.Flatten(0))
    torch_numpy(net, values)
    result = pi.importance(
        pi.Model(net, pi.Inputs([part])), store, pi.Context(draws=1), accelerate=accelerate
    )
    assert list(result["cells"]) == [1, 8, 16, 24]
    rings = np.maximum.outer(*[[2, 1, 0, 1, 2]] * 2)
    donated = values[result["donor"].values[0, 0]]
    masks = [rings == 0, rings == 1, rings == 2, rings > 0]
    wanted = [torch_numpy(net, np.where(mask, donated, values)) for mask in masks]
    np.testing.assert_allclose(result["prediction"][0, :, 0], wanted, atol=1e-5)


def test_shapley_colours_by_the_centre_code_and_the_series_mean():
    result = pi.importance(pi.Model(CnnLstm(), pi.Inputs(PARTS)), STORE, pi.Shapley(draws=2))
    values = result["feature_value"]
    codes = np.unique(STORE["cover"][:, 2, 2], return_inverse=True)[1]
    np.testing.assert_array_equal(values.sel(feature="cover"), codes)
    np.testing.assert_allclose(
        values.sel(feature="heat"), STORE["weather"][..., 1].mean("year"), atol=1e-6
    )


@pytest.mark.parametrize("array", ["patches", "height"])
def test_gradients_share_out_the_cells_of_any_raster(array):
    """For a linear model, a cell's share is its weight times its difference from the donors'."""
    store = over_time(24)
    store["height"] = store["patches"][:, 0, 0].drop_vars(["channel", "feature"])
    values = store[array].values
    weight = torch.randn(values.shape[1:], generator=torch.Generator().manual_seed(0))
    line = nn.Linear(weight.numel(), 1)
    line.weight.data = weight.reshape(1, -1)
    net = Net(lambda line, batch: line(batch["x"].flatten(1)), line)
    method = pi.Shapley(draws=23, estimator="gradients")
    result = pi.importance(pi.Model(net, pi.Inputs({"x": array})), store, method)
    shares = (values - values.mean(axis=0)) * weight.numpy()
    shares = shares.sum(axis=2) if array == "patches" else shares[:, None]
    wanted = shares.sum(axis=(2, 3)).T
    np.testing.assert_allclose(result["attribution"][0], wanted, atol=0.01 * wanted.std())
    np.testing.assert_allclose(result["cell_attribution"][0], np.abs(shares).mean(axis=0), rtol=0.2)


def test_conditional_takes_codes_for_classes_whatever_their_numbers():
    def measured(numbers):
        store = STORE.assign(cover=STORE["cover"].copy(data=numbers[STORE["cover"].values]))
        meaning = np.argsort(numbers)
        model = pi.Model(
            lambda codes, depth: meaning[codes[:, 2, 2]] + depth[:, 0],
            pi.Inputs(["cover", "depth"]),
        )
        with warnings.catch_warnings(action="ignore"):  # of few points
            return pi.importance(model, store, pi.Conditional(draws=2))["prediction"][0, 0]

    first, second = measured(np.arange(7)), measured(np.array([3, 6, 0, 2, 5, 1, 4]))
    np.testing.assert_allclose(first, second)
    assert (first[0] != first[1]).any()


@pytest.mark.slow
def test_a_job_file_on_workers_takes_named_parts_and_an_output(tmp_path):
    pi.save_store(STORE.rename(variable="kind"), tmp_path / "store.zarr")
    (tmp_path / "own.py").write_text(
        "def build():\n"
        "    return lambda given: {'sd': given['codes'][:, 0], 'mean': given['series'][:, 0, 1]}"
    )
    (tmp_path / "job.toml").write_text("""
        data = "store.zarr"
        out = "out"
        [models.own]
        load = "own.py:build"
        output = "mean"
        inputs.parts = { series = "weather", codes = "cover" }
        inputs.feature_dims = { weather = "kind" }
    """)
    patchimp("run", tmp_path / "job.toml", "--workers", 1)
    result = pi.open_result(tmp_path / "out")
    wanted, _ = naive_predictions(lambda store: store["weather"].values[:, 0, 1], STORE, result)
    np.testing.assert_allclose(result["prediction"][0], wanted, atol=1e-6)
