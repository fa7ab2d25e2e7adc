"""Which route a call takes, and what the result says of it."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import patchimp as pi
from patchimp._routes import linear

VALUES = np.random.default_rng(0).normal(size=(3000, 4))
TARGET = VALUES @ [3, 2, 1, 0]


def test_the_size_of_a_job_alone_decides():
    ridge = Ridge().fit(VALUES, TARGET)
    for rows, route in [(range(100), "direct"), (None, "linear"), (range(100), "direct")]:
        call = {"models": ridge, "data": VALUES, "target": TARGET, "rows": rows}
        assert pi.estimate(**call).routes == {"model": route}
        assert pi.importance(**call)["route"].item() == route


def test_a_shortcut_that_breaks_warns(monkeypatch):
    monkeypatch.setattr(linear, "as_numbers", None)
    with pytest.warns(pi.PatchimpWarning, match="shortcut for model 'model' broke"):
        result = pi.importance(Ridge().fit(VALUES, TARGET), VALUES, target=TARGET)
    assert result["route"].item() == "direct"


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("first_declined", "route"), [(2900, "forest"), (500, "direct")])
def test_the_route_is_the_one_that_made_most_predictions(first_declined, route, on_disk, tmp_path):
    pytest.importorskip("numba")
    model = HistGradientBoostingRegressor(max_iter=20).fit(VALUES, TARGET)
    values = VALUES.copy()
    values[first_declined:, 3] = np.inf
    out = tmp_path / "out" if on_disk else None
    result = pi.importance(model, values, target=TARGET, accelerate="always", out=out)
    assert result["route"].item() == route
    np.testing.assert_allclose(result["baseline_prediction"][0], model.predict(values))
