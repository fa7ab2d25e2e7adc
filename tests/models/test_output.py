"""`Model(output=...)`, on each library against the naive loop, and with its shortcut."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, VotingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from xgboost import XGBRegressor

import patchimp as pi
from tests.models.support import assert_naive, torch_numpy
from tests.reference import field
from tests.routes.first_layer.designs import Net
from tests.routes.first_layer.harness import to_onnx

COLUMNS = ["slope", "wet ness", "noise"]
Gaussian = namedtuple("Gaussian", ["mean", "variance"])
STORE = field(24)
X = STORE["patches"].values


def layers(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(36, outputs))


def unet(outputs):
    def forward(down, middle, up, last, x):
        skip = down(x).relu()
        return last(torch.cat([skip, up(middle(skip).relu())], 1))

    torch.manual_seed(0)
    down, middle = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, stride=2)
    return Net(forward, down, middle, nn.ConvTranspose2d(4, 4, 3, 2), nn.Conv2d(8, outputs, 1))


FORMS = {
    "columns": (lambda y: y, 1),
    "from the end": (lambda y: y, -2),
    "heads": (lambda y: (y[:, :1].exp(), y[:, 1:2]), 1),
    "dict": (lambda y: {"variance": y[:, 0].exp(), "mean": y[:, 1]}, "mean"),
    "one head": (lambda y: {"quantiles": y}, 1),
    "named tuple": (lambda y: Gaussian(y[:, 1], y[:, 0].exp()), "mean"),
    "function": (lambda y: Gaussian(y[:, 1] / 2, y[:, 0].exp()), lambda raw: 2 * raw.mean),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_output_of_a_network(form):
    finish, output = FORMS[form]
    trunk = layers(3)
    model = pi.Model(Net(lambda trunk, x: finish(trunk(x)), trunk), output=output)
    assert_naive(model, STORE, lambda s: torch_numpy(trunk, s["patches"])[:, 1], "first_layer")


def test_the_mean_of_a_distribution():
    trunk = layers(2)
    net = Net(lambda trunk, x: torch.distributions.Normal(*trunk(x).exp().T), trunk)
    model = pi.Model(net, output=lambda normal: normal.mean)
    assert_naive(model, STORE, lambda s: np.exp(torch_numpy(trunk, s["patches"])[:, 0]), "direct")


@pytest.mark.parametrize("library", ["torch", "onnx"])
def test_the_centre_of_a_u_net(library, tmp_path):
    net = unet(1)
    predictor = net if library == "torch" else to_onnx(net, [X], tmp_path / "unet.onnx")
    model = pi.Model(predictor, output="centre")
    assert_naive(model, STORE, lambda s: torch_numpy(net, s["patches"])[:, 0, 2, 2], "first_layer")


def test_the_centre_of_a_keras_map_with_as_many_classes_as_rows():
    import keras

    net = keras.Sequential(
        [keras.Input((5, 5, 3)), keras.layers.Conv2D(5, 3, padding="same", activation="softmax")]
    )

    def predict(store):
        return np.asarray(net(np.moveaxis(store["patches"].values, 1, -1)))[:, 2, 2]

    model = pi.Model(net, output="centre")
    assert_naive(model, STORE, predict, "first_layer", target=list("abcde" * 5)[:24])


def test_some_of_fifty_species():
    net, chosen = layers(50), [41, 3, 17]
    present = torch_numpy(net, X) > np.median(torch_numpy(net, X), axis=0)
    store = STORE.assign({f"species_{n}": ("point", present[:, n]) for n in chosen})
    assert_naive(
        pi.Model(net, output=chosen, transform="logits"),
        store,
        lambda s: torch_numpy(net, s["patches"])[:, chosen],
        "first_layer",
        target=[f"species_{n}" for n in chosen],
    )


def test_heads_go_to_their_own_targets_or_else_in_order():
    def predict(x):
        return {"sand": x[:, 0, 0, 0], "clay": x[:, 1, 0, 0], "silt": x[:, 2, 0, 0]}

    store = STORE.assign(clay=STORE["soc"], sand=STORE["soc"], top=STORE["soc"])
    model = pi.Model(predict, output=["sand", "clay"])
    for target, channels in [(["clay", "sand"], [1, 0]), (["soc", "top"], [0, 1])]:
        assert_naive(model, store, lambda s, at=channels: s["patches"][:, at, 0, 0], target=target)


def test_table_models_keep_their_shortcuts(train, test):
    def of(fitted, method="predict"):
        def predict(store):
            return getattr(fitted, method)(store[COLUMNS].to_dataframe())

        return predict

    table, store = train[COLUMNS], pi.from_table(test)
    quantiles = XGBRegressor(
        n_estimators=5, objective="reg:quantileerror", quantile_alpha=[0.1, 0.5, 0.9], n_jobs=1
    ).fit(table, train["carbon"])
    model = pi.Model(quantiles, output=1)
    assert_naive(model, store, lambda s: of(quantiles)(s)[:, 1], "forest", target="carbon")

    for kind, route in [(RandomForestRegressor(5), "forest"), (LinearRegression(), "linear")]:
        both = kind.fit(table, train[["C/N", "carbon"]])
        model = pi.Model(both, output=1)
        assert_naive(model, store, lambda s, own=both: of(own)(s)[:, 1], route, target="carbon")

    species = RandomForestClassifier(5).fit(table, np.c_[train["C/N"] > 14, train["present"]])
    second = of(species, "predict_proba")
    model = pi.Model(species, output=1)
    assert_naive(model, store, lambda s: second(s)[1][:, 1], "forest", target="present")

    # Whichever class is picked, it is scored as that class.
    logistic = LogisticRegression().fit(table, train["present"])
    own = of(logistic, "predict_proba")
    for output in (0, 1, lambda both: both[:, 1]):
        model = pi.Model(logistic, output=output)
        assert_naive(model, store, lambda s: own(s)[:, 1], "linear", target="present")


def test_one_class_by_its_label_without_a_target(train, test):
    forest = RandomForestClassifier(5).fit(train[COLUMNS], train["drainage"])
    result = pi.importance(pi.Model(forest, output="good"), test[COLUMNS], pi.Shapley(draws=2))
    good = forest.predict_proba(test[COLUMNS])[:, 1]
    np.testing.assert_allclose(
        result["attribution"][0].sum("feature"), good - good.mean(), atol=1e-5
    )
    two = pi.importance(pi.Model(forest, output=["poor", 0]), test[COLUMNS], pi.Shapley(draws=2))
    assert list(two["target"]) == ["poor", "fair"]


@pytest.mark.parametrize("kind", ["linear", "forest", "voting"])
def test_a_curved_function_is_not_shared_out_as_a_sum(kind, train, test):
    forest, line = RandomForestRegressor(3, max_depth=4), LinearRegression()
    voting = VotingRegressor([("forest", forest), ("line", line)])
    fitted = {"linear": line, "forest": forest, "voting": voting}[kind]
    fitted.fit(train[COLUMNS], train["carbon"])
    model = pi.Model(fitted, output=lambda carbon: np.where(carbon > 6, carbon, 6))
    quick, direct = (
        pi.importance(model, test[COLUMNS], pi.Shapley(draws=2), accelerate=accelerate)
        for accelerate in ("always", False)
    )
    assert quick["route"].item() == ("direct" if kind == "voting" else kind)
    np.testing.assert_allclose(quick["attribution"], direct["attribution"], atol=1e-5)


def test_a_refit_has_its_output_picked_too(train):
    def fit(arrays, target, seed):
        return LinearRegression().fit(arrays[0], np.c_[-target, target])

    rows, options = train.index < 200, {"target": train["carbon"]}
    fitted = fit([train[COLUMNS]], train["carbon"], 0)
    model = pi.Model(fitted, output=1, train=rows)
    plain = pi.Model(LinearRegression().fit(train[COLUMNS], train["carbon"]), train=rows)
    found = pi.importance(model, train[COLUMNS], pi.Refit(fit, draws=1), **options)
    wanted = pi.importance(plain, train[COLUMNS], pi.Refit(), **options)
    np.testing.assert_allclose(found["prediction"], wanted["prediction"])
    with pytest.raises(pi.PatchimpError, match=r"has `output`.*Pass Refit\(fit\)"):
        pi.importance(model, train[COLUMNS], pi.Refit(), **options)


def three(x):
    return x[:, :, 2, 2] + 5 * x[:, :1].mean(axis=(2, 3))


def uneven(x):
    return [three(x), three(x)[:, 1]]


@pytest.mark.parametrize("predict", [three, uneven])
def test_expected_may_be_raw_or_picked(predict):
    for expected in (predict(X), three(X)[:, 1], three(X)[:, 1].tolist()):
        pi.importance(pi.Model(predict, output=1, expected=expected), STORE)
    for wrong in (predict(X + 1), three(X)[:, 0]):
        with pytest.raises(pi.PatchimpError, match="does not reproduce"):
            pi.importance(pi.Model(predict, output=1, expected=wrong), STORE)


def test_another_output_does_not_resume(tmp_path):
    first = pi.importance(pi.Model(three, output=1), STORE, out=tmp_path / "out")
    assert first.equals(pi.importance(pi.Model(three, output=1), STORE, out=tmp_path / "out"))
    with pytest.raises(pi.PatchimpError, match="the `output` of model"):
        pi.importance(pi.Model(three, output=2), STORE, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("predict", "output", "message"),
    [
        (three, None, r"Model\(output=...\)"),
        (lambda x: x, None, "output='centre'"),
        (lambda x: {"mean": three(x), "sd": three(x)}, None, r"Model\(output=...\)"),
        (lambda x: {"mean": three(x), "sd": three(x)}, "Mean", "Did you mean 'mean'"),
        (three, 3, "from 0 to 2"),
        (three, "mean", "from 0 to 2"),
        (three, "centre", "needs a map"),
        (lambda x: x, 0, "unclear what"),
        (three, lambda y: y["mean"], r"`output` function(.|\n)*\(24, 3\)"),
        *[(three, bad, "must be a position") for bad in (0.5, True, [], [1, 1], [[0]])],
    ],
)
def test_errors_say_what_to_pass(predict, output, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.importance(pi.Model(predict, output=output), STORE)
