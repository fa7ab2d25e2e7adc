"""Expected gradients of PyTorch modules, against autograd, closed forms and Captum."""

import pickle

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn

import patchimp as pi
from tests.inputs.test_shapes import mixed, over_time
from tests.routes.first_layer import designs
from tests.routes.first_layer.designs import Net
from tests.routes.first_layer.harness import patches
from tests.routes.gradients.integral import assert_close, naive_terms, solved

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:The gradients of model"
)

X = patches(rows=12)
STORE = pi.from_arrays(X)


def explain(model, store=STORE, draws=3, **options):
    method = pi.Shapley(draws=draws, estimator="gradients")
    return pi.importance(model, store, method, progress=False, **options)


def assert_is_the_integral(result, function, x=X):
    (terms,) = naive_terms(function, [x], result)
    assert_close(result["attribution"][0], solved(terms, result))
    assert_close(result["cell_attribution"][0], np.abs(terms.mean(axis=0)).mean(axis=0))


STRAIGHT = [
    *({"first": name} for name in ("strided", "even", "reflect", "residual", "parallel", "dense")),
    *({"before": [name]} for name in ("scaling", "batch norm", "crop", "padding with a value")),
    *({"later": name} for name in ("wide", "excitation", "view kept")),
    *({"bypass": name} for name in ("centre skip", "means")),
]


@pytest.mark.slow
@pytest.mark.parametrize("design", STRAIGHT, ids=str)
def test_the_first_layer_runs_only_at_the_ends(design):
    net = designs.build(X, **design)
    result = explain(net)
    assert result["route"].item() == "first_layer"
    assert_is_the_integral(result, net)


@pytest.mark.parametrize("before", ["logarithm", "in place", "softmax", "ratio"])
def test_a_path_that_bends_at_once_is_still_straight_in_the_inputs(before):
    net = designs.build(X, before=[before])
    assert_is_the_integral(explain(net), net)


def test_a_module_with_a_fused_step_is_differentiated_whole():
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    tokens = Net(lambda conv, x: conv(x).flatten(2).mT, designs.conv())
    net = designs.ready(nn.Sequential(tokens, encoder, designs.head()), X)
    assert_is_the_integral(explain(net), net)
    assert all(weight.grad is None for weight in net.parameters())


def test_a_linear_network_gives_its_weights_times_the_distance_from_the_mean():
    net = designs.ready(nn.Sequential(nn.Flatten(), nn.LazyLinear(1)), X)
    weights = net[1].weight.detach().numpy().reshape(X.shape[1:])
    weights[2] = 0
    result = explain(net, draws=2)
    assert_close(result["attribution"][0], ((X - X.mean(axis=0)) * weights).sum(axis=(2, 3)).T)
    assert not result["attribution"][0, 2].any()
    assert np.abs(result["attribution_gap"]).max() < 1e-5


def test_squares_are_shared_exactly():
    result = explain(Net(lambda x: (x[:, :, 3, 3] ** 2).sum(1)))
    squares = X[:, :, 3, 3] ** 2
    assert_close(result["attribution"][0], (squares - squares.mean(axis=0)).T)


def test_values_approach_captums_integrals_over_every_donor():
    from captum.attr import IntegratedGradients

    net, x = designs.build(X, later="residual"), torch.tensor(X)
    own, donors = x.repeat_interleave(len(x), 0), x.repeat(len(x), 1, 1, 1)
    pairs = IntegratedGradients(net).attribute(own, donors, n_steps=16).sum((2, 3))
    true = pairs.reshape(len(x), len(x), -1).mean(1).T.numpy()
    found = explain(net, draws=400)["attribution"][0].values
    assert np.linalg.norm(found - true) < 0.02 * np.linalg.norm(true)


def test_the_gap_is_what_all_features_leave_of_the_prediction():
    net = designs.build(X)
    whole, part = explain(net), explain(net, features=STORE["channel"].values[[5, 1]])
    left = whole["baseline_prediction"] - whole["mean_prediction"]
    left -= whole["attribution"].sum("feature")
    assert np.abs(left).max() > 1e-4
    for result in (whole, part):
        np.testing.assert_allclose(result["attribution_gap"], left, atol=1e-6)
    for name in ("attribution", "cell_attribution"):
        assert_close(part[name], whole[name].sel(feature=part["feature"]).values)


@pytest.mark.filterwarnings("error")
def test_a_wide_gap_is_warned_of():
    net = Net(lambda x: 0.1 * x[:, 0, 0, 0] + x[:, 0, 0, 0].sign())
    with pytest.warns(UserWarning, match="miss its predictions by more than 20%"):
        explain(net)


@pytest.mark.parametrize("options", [{"batch_size": 9}, {"accelerate": False}, {"out": "a.zarr"}])
def test_nothing_depends_on_how_the_work_is_cut(options, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    net, store = designs.build(X, later="wide"), pi.from_arrays(patches(rows=40))
    whole = explain(net, store)
    monkeypatch.setattr(
        "patchimp._engine.points.sizing.BATCH_BYTES", 1500
    )  # a few features at a time
    found = explain(net, store, **options)
    for name in ("attribution", "cell_attribution"):
        assert_close(found[name], whole[name].values)


def test_windows_add_up_cell_by_cell_and_a_column_has_no_cells():
    def forward(near, far, head, small, large, depth):
        return head(torch.cat([near(small).flatten(1), depth * far(large).flatten(1)], 1))

    table = pd.DataFrame({"depth": X[:, 0, 0, 0] + 1, "share": np.arange(12.0)})
    arrays = [X[..., 2:5, 2:5], X, table[["depth"]].to_numpy()]
    net = designs.ready(Net(forward, designs.conv(), designs.conv(), designs.head()), *arrays)
    store = pi.from_arrays(X, channels=list("abcdefgh"), points=table)
    model = pi.Model(net, pi.Inputs([3, 7, "depth"]))
    result = explain(model, store, groups={"pair": ["a", "b"]}, weights="share")
    small, large, depth = naive_terms(net, arrays, result)
    large[..., 2:5, 2:5, :] += small
    pair = large[:, :, :2].sum(axis=2, keepdims=True)
    found = result.isel(model=0).sel(feature=["pair", "depth"])
    assert_close(found["attribution"], [solved(pair, result), solved(depth, result)])
    cells = np.average(np.abs(pair.mean(axis=0)), axis=0, weights=table["share"])
    assert_close(found["cell_attribution"][0], cells)
    assert found["cell_attribution"][1].isnull().all()
    assert list(found["row"]) == list(found["col"]) == list(range(-3, 4))


def test_models_with_unlike_windows_share_a_centre():
    corner = Net(lambda x: x[:, 0, 0, -1])
    models = [pi.Model(corner, pi.Inputs([size])) for size in (3, 7)]
    cells = explain(models)["cell_attribution"].isel(feature=0).to_series()
    assert [index[1:] for index in cells[cells > 0].index] == [(-1, 1), (-3, 3)]


@pytest.mark.parametrize(
    ("count", "last", "options", "scored"),
    [
        (3, nn.Softmax(1), {"classes": [2, 0, 1]}, lambda y: y[:, [1, 2, 0]]),
        (2, nn.Softmax(1), {}, lambda y: y[:, 1]),
        (2, nn.Identity(), {"transform": "logits"}, lambda y: y[:, 1] - y[:, 0]),
    ],
)
def test_classes_are_explained_as_they_are_scored(count, last, options, scored):
    layers = designs.conv(), nn.Tanh(), nn.Flatten(), nn.LazyLinear(count), last
    net = designs.ready(nn.Sequential(*layers), X)
    store = pi.from_arrays(X, target=np.arange(len(X)) % count)
    result = explain(pi.Model(net, **{"classes": range(count)} | options), store)
    assert_is_the_integral(result, lambda x: scored(net(x)))


def test_named_heads_are_targets():
    body = designs.build(X)
    net = Net(lambda body, x: {"soc": body(x), "clay": x[:, 1, 0, 0].tanh()}, body)
    result = explain(net)
    assert list(result["target"].values) == ["soc", "clay"]
    assert_is_the_integral(result, lambda x: torch.column_stack(list(net(x).values())))


def test_a_table_has_no_cells():
    table = pd.DataFrame(X[:, :3, 0, 0], columns=list("abc"))
    net = designs.ready(designs.head(), table.to_numpy())
    result = explain(net, table)
    assert "cell_attribution" not in result
    (terms,) = naive_terms(net, [table.to_numpy()], result)
    assert_close(result["attribution"][0], solved(terms, result))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x[:, 0, 0, 0], "neither a PyTorch module nor a Keras model"),
        (Net(lambda x: x[:, 0, 0, 0] + (x[:, 1, 0, 0] > 0)), "uses 'b' in a way that has no grad"),
        (Net(lambda x: x.detach()[:, 0, 0, 0]), "no gradient|cannot be differentiated"),
        (Net(lambda x: torch.tensor(x.numpy()[:, 0, 0, 0])), "cannot be differentiated"),
    ],
)
def test_what_has_no_gradient_is_refused(model, reason):
    with pytest.raises(pi.PatchimpError, match=f"({reason}).*estimator='swaps'"):
        explain(model, pi.from_arrays(X, channels=list("abcdefgh")))


def test_an_estimator_and_sage_are_refused():
    table = pd.DataFrame(X[:, :2, 0, 0], columns=list("ab"))
    with pytest.raises(pi.PatchimpError, match="neither a PyTorch module"):
        explain(LinearRegression().fit(table, table["a"]), table)
    with pytest.raises(pi.PatchimpError, match="SAGE needs the predictions of swaps"):
        pi.Shapley(estimator="gradients", metric="mse")


def test_a_missing_cell_that_the_module_fills_itself_is_refused():
    x = X.copy()
    x[-1, 0, 0, 0] = np.nan
    with pytest.raises(pi.PatchimpError, match="no finite gradient"):
        explain(Net(lambda x: x.nan_to_num().mean((1, 2, 3))), pi.from_arrays(x))


def test_named_parts_of_every_shape():
    def forward(parts):
        cube, height, weather = parts["cube"], parts["height"], parts["weather"]
        return (cube[:, 1:3, 0, 2, 1].sum(1) * weather[:, 4, 0] + height[:, 0, 0]).tanh()

    store = over_time().assign(weather=mixed()["weather"] / 600, height=mixed()["cover"] / 7)
    inputs = pi.Inputs(
        {"cube": 3, "height": "height", "weather": "weather"}, layout="channels_last"
    )
    result = explain(pi.Model(Net(forward), inputs), store)
    arrays = inputs.arrays(store)
    terms = naive_terms(
        lambda *parts: forward(dict(zip(arrays, parts, strict=True))), arrays.values(), result
    )
    channels = terms[0][..., 1, :], terms[1], terms[2][..., 0, :]
    found = result.isel(model=0).sel(feature=["nir", "height", "rain"])
    assert_close(
        found["attribution"], [solved(channel[:, :, None], result) for channel in channels]
    )
    assert_close(found["cell_attribution"][0], np.abs(channels[0].sum(2).mean(0)).mean(0))


def test_class_codes_are_refused():
    net = Net(lambda table, codes: table(codes[:, 2, 2]), nn.Embedding(7, 1))
    with pytest.raises(pi.PatchimpError, match="'cover' takes whole numbers"):
        explain(pi.Model(net, pi.Inputs(["cover"])), mixed())


def test_folds_travel_to_a_worker_and_are_reported(tmp_path):
    net, store = designs.build(X), STORE.assign(fold=("point", np.arange(len(X)) % 2))
    folds = [pi.Model(net, train={"fold": 1 - fold}) for fold in (0, 1)]
    with dask.config.set(scheduler="synchronous"):
        lazy = explain(folds, store, compute=False)
        (result,) = dask.compute(pickle.loads(cloudpickle.dumps(lazy)))
    result.to_netcdf(tmp_path / "result.nc")
    result, whole = pi.open_result(tmp_path / "result.nc"), explain(net, store)
    misses = result["attribution"].mean("model").values - whole["attribution"].values
    assert np.linalg.norm(misses) < np.linalg.norm(whole["attribution_se"])
    assert_close(result["cell_attribution"].mean("model"), whole["cell_attribution"].values)
    assert len(pi.summary(result)) == X.shape[1]


def test_a_picked_output_is_followed_unless_the_pick_is_curved():
    net = designs.ready(nn.Sequential(designs.conv(), nn.Tanh(), nn.Conv2d(4, 1, 3)), X)
    result = explain(pi.Model(net, output="centre"))
    assert_is_the_integral(result, lambda x: net(x)[:, 0, 1, 1])
    assert result.attrs["method"].startswith("expected gradients")
    with pytest.raises(pi.PatchimpError, match="a curved function"):
        explain(pi.Model(net, output=lambda raw: raw.max(axis=(1, 2, 3))))


def test_a_layer_that_is_alike_in_the_first_rows_is_not_taken_for_a_step():
    x = patches(rows=24)
    x[:, 1] = 0
    x[10, 1] = 1
    result = explain(Net(lambda x: x[:, :2, 0, 0].sum(1)), pi.from_arrays(x))
    assert_close(result["attribution"][0, 1], x[:, 1, 0, 0] - 1 / 24)
