"""What a call does unless it is told otherwise: the metric that ranks, and the models' names."""

import numpy as np
import pandas as pd
import pytest

import patchimp as pi

TABLE = pd.DataFrame({"clay": np.linspace(1, 2, 40), "carbon": np.linspace(1, 2, 40)})


def test_a_true_driver_outranks_an_unused_feature_though_the_ccc_rises():
    a, apart, unused, error = np.random.default_rng(0).normal(size=(4, 20_000))
    table = pd.DataFrame({"a": a, "b": 0.9 * a + 0.19**0.5 * apart, "unused": unused})
    target = a - 0.5 * table["b"].values + 1.3 * error
    result = pi.importance(lambda t: t["a"] - 0.5 * t["b"], table, target=target)
    ranked = pi.summary(result)["importance"]
    assert list(ranked.index) == ["a", "b", "unused"]
    assert ranked["b"] == pytest.approx(np.sqrt(1.3**2 + 2 * 0.5**2) - 1.3, abs=0.01)
    assert pi.summary(result, metric="ccc").loc["b", "importance"] < -0.04


def model(transform=None, **options):
    forward = {None: np.asarray, "log": np.log}.get(transform, np.sqrt)
    return pi.Model(lambda t: forward(t["clay"]), transform=transform, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transforms", "metric"),
    [
        ([None, None], "rmse"),
        (["log", "log"], "rmse_transform"),
        ([(np.sqrt, np.square)] * 2, "rmse_transform"),
        (["log", "sqrt"], "rmse"),
        (["log", None], "rmse"),
    ],
)
def test_models_are_ranked_in_their_own_space_only_if_they_share_it(transforms, metric):
    result = pi.importance([model(own) for own in transforms], TABLE, target="carbon")
    assert result.attrs["ranked_by"] == metric


def test_families_name_their_models(tmp_path):
    models = {"cnn": [model(), model()], "forest": {"deep": model()}, "glm": model()}
    result = pi.importance(models, TABLE, target="carbon", out=tmp_path / "result.zarr")
    assert result["model"].values.tolist() == ["cnn_0", "cnn_1", "forest_deep", "glm"]
    assert result.coords["family"].values.tolist() == ["cnn", "cnn", "forest", "glm"]
    assert "family" not in pi.importance({"a": model()}, TABLE, target="carbon").variables
    own = pi.importance({"a": model(family="cnn")}, TABLE, target="carbon")
    assert (own["model"].item(), own["family"].item()) == ("a", "cnn")


@pytest.mark.parametrize(
    ("models", "message"),
    [({"cnn": []}, "'cnn' is empty"), ({"cnn": [model()], "cnn_0": model()}, "called 'cnn_0'")],
)
def test_families_that_cannot_be_named(models, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.importance(models, TABLE, target="carbon")
