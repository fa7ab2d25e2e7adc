"""Pooled members, with their own inputs, weights and shortcuts, are the ensemble as one model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import nn

import patchimp as pi
from tests.models.support import torch_numpy
from tests.reference import field

pytestmark = pytest.mark.filterwarnings("ignore:.*shows no skill")

STORE = field(60)


@pytest.fixture(scope="module")
def ensemble():
    """Its members, and itself as a function."""
    torch.manual_seed(0)
    cnn = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4, 1))
    train = field(80, seed=1)
    means = pi.Inputs([5], channels=["a", "b"], layout="table")
    forest = RandomForestRegressor(5, random_state=0).fit(
        means.arrays(train)[0].values, train["soc"]
    )

    def whole(x):
        of_trees = forest.predict(x[:, :2].mean(axis=(2, 3), dtype=float))
        return 0.25 * torch_numpy(cnn, x[..., 1:4, 1:4])[:, 0] + 0.75 * of_trees

    return [pi.Model(cnn, pi.Inputs([3])), pi.Model(forest, means, ensemble_weight=3)], whole


@pytest.mark.slow
@pytest.mark.parametrize("method", [pi.Permutation(draws=3), pi.Shapley(draws=3)], ids=str)
def test_pooled_members_are_the_weighted_ensemble(ensemble, method, tmp_path):
    members, whole = ensemble
    pi.importance(members, STORE, method, accelerate="always", out=tmp_path / "out")
    result = pi.open_result(tmp_path / "out")
    assert list(result["route"]) == ["first_layer", "forest"]
    columns = ["importance", "ci_low", "ci_high"]
    found = pi.summary(result, combine="pooled", ci=0.9)[columns]
    wanted = pi.summary(pi.importance(whole, STORE, method), ci=0.9)[columns]
    # The forest's Shapley shares are exact, and those of the function are sampled.
    pd.testing.assert_frame_equal(
        found, wanted, atol=0.02 if isinstance(method, pi.Shapley) else 1e-5
    )

    equal = [members[0], replace(members[1], ensemble_weight=1)]
    with pytest.raises(pi.PatchimpError, match="ensemble_weight"):
        pi.importance(equal, STORE, method, out=tmp_path / "out")


@pytest.mark.parametrize("weight", [0, -1, np.nan, "2"])
def test_a_weight_is_a_positive_number(weight):
    with pytest.raises(pi.PatchimpError, match="above 0"):
        pi.Model(np.sum, ensemble_weight=weight)
