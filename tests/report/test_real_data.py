"""Three seeds of a CNN on Vindum: what docs/reading.md quotes, and Shapley's figures."""

import numpy as np
import pytest

import patchimp as pi


@pytest.fixture(scope="module")
def vindum(real_data):
    pytest.importorskip("torch")
    from tests.small_cnn import TwoWindows, trained

    folder, train = real_data / "vindum", {"dataset": "Training"}
    store = pi.extract(
        folder / "cov", folder / "Vindum_SOM.csv", window=9, target="SOM", x="UTMX", y="UTMY"
    )
    inputs = pi.Inputs([3, 9]).fit(store, train)
    target = np.log1p(store["SOM"].values[store["dataset"].values == "Training"])[:, None]
    arrays = inputs.arrays(store, train)
    nets = [trained(lambda: TwoWindows(19), arrays, target, seed) for seed in range(3)]
    models = [pi.Model(net, inputs, transform="log1p", clip=(0, 40), train=train) for net in nets]
    return models, store


def test_the_origin_of_the_blocks_changes_the_answer_on_vindum(vindum):
    models, store = vindum

    def bluespot(within):
        result = pi.permutation_importance(models, store, within=within, metric="rmse_transform")
        return pi.summary(result, ci=0.95).loc["bluespot"]

    shifted_blocks = (store["x"] + 50) // 100 * 1e6 + (store["y"] + 50) // 100
    overall, in_blocks, shifted = map(bluespot, (None, 100, shifted_blocks))
    print(overall, in_blocks, shifted, sep="\n")
    assert overall["importance"] > in_blocks["importance"] > 2 * shifted["importance"] > 0
    assert overall["ci_high"] - overall["importance"] > 2 * overall["sd_draws"]


def test_a_beeswarm_and_a_dependence_figure_in_five_lines(vindum, tmp_path):
    models, store = vindum

    result = pi.importance(models, store, pi.Shapley())
    beeswarm = pi.plot(result)
    beeswarm.figure.savefig(tmp_path / "beeswarm.png", dpi=200)
    dependence = pi.plot_dependence(result, "DVI", colour="twi")
    dependence.figure.savefig(tmp_path / "dependence.png", dpi=200)

    assert {label.get_text() for label in beeswarm.get_yticklabels()[:2]} == {"bluespot", "DVI"}
    assert len(beeswarm.collections[0].get_offsets()) == 19 * 72
    assert beeswarm.get_xlabel() == "Attribution to predicted log1p(SOM)"
    assert np.corrcoef(dependence.collections[0].get_offsets().T)[0, 1] < -0.8
