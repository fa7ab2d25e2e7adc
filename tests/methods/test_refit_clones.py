"""A clone is compared with the model that it stands for."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import patchimp as pi


@pytest.mark.parametrize("to_folder", [False, True])
def test_a_clone_that_lost_the_weights_is_warned_of(to_folder, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(300, 2)), columns=["clay", "noise"])
    carbon = table["clay"] + random.normal(0, 0.3, 300)
    train, is_spoilt = table.index < 200, table.index < 30
    carbon[is_spoilt] *= -3
    fitted = LinearRegression().fit(table[train], carbon[train], ~is_spoilt[train])
    own_rmse = np.sqrt(np.mean((fitted.predict(table[~train]) - carbon[~train]) ** 2))

    out = tmp_path / "out" if to_folder else None
    with pytest.warns(pi.PatchimpWarning, match=f"against {own_rmse:.3g}.*sample_weight"):
        pi.importance(pi.Model(fitted, train=train), table, pi.Refit(), target=carbon, out=out)
