"""From real rasters to a ranking, with networks trained on the spot."""

import numpy as np
import pytest
import torch
from torch import nn

import patchimp as pi
from tests.reference import naive_rise_in_rmse, of
from tests.small_cnn import TwoWindows, trained


def column(store, name, rows):
    return store[name].values[rows].astype("float32")


def test_vindum(real_data, tmp_path):
    folder = real_data / "vindum"
    store = pi.extract(
        folder / "cov",
        folder / "Vindum_SOM.csv",
        window=9,
        target="SOM",
        x="UTMX",
        y="UTMY",
        out=tmp_path / "vindum.zarr",
    )
    train = {"dataset": "Training"}
    inputs = pi.Inputs([3, 9]).fit(store, train)
    target = np.log1p(column(store, "SOM", store["dataset"].values == "Training"))[:, None]
    nets = [
        trained(lambda: TwoWindows(19), inputs.arrays(store, train), target, seed)
        for seed in range(3)
    ]
    models = [pi.Model(net, inputs, transform="log1p", clip=(0, 40), train=train) for net in nets]

    for within, alone in ((None, 0), (100, 4)):
        result = pi.importance(models, store, pi.Permutation(draws=5, within=within))
        assert (result["baseline"].sel(metric="ccc_transform") > 0.8).all()
        assert pi.summary(result, metric="rmse_transform").index[0] == "bluespot"
        assert result["n_points"].values.tolist() == [72] * 3
        assert result["n_alone"].values.tolist() == [alone] * 3
    assert len(pi.plot(result).get_yticklabels()) == 19

    def predict(swapped):
        with torch.no_grad():
            output = nets[0](*map(torch.as_tensor, inputs.arrays(swapped)))
        return np.expm1(output.numpy()[:, 0]).clip(0, 40)

    store = store[["patches", "SOM"]].compute()
    model = pi.Model(nets[0], inputs, transform="log1p", clip=(0, 40))
    expected = naive_rise_in_rmse(predict, store, result, "SOM")
    for accelerate, route in ((False, "direct"), ("always", "first_layer")):
        rows = {"point": result["point"]}
        one = pi.permutation_importance(model, store, within=100, rows=rows, accelerate=accelerate)
        assert one["route"].item() == route
        np.testing.assert_allclose(of(one), expected, atol=2e-5)


class WithDepth(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.patch = nn.Sequential(nn.Conv2d(channels, 8, 3), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(9, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, patches, depth):
        return self.head(torch.cat([self.patch(patches), depth], dim=1))


def test_edgeroi_folds_with_depth(real_data):
    folder = real_data / "edgeroi"
    store = pi.extract(
        folder / "grid100",
        folder / "horizons_with_coords.csv",
        window=3,
        target="ORCDRC",
        x="LONGDA94",
        y="LATGDA94",
        crs="EPSG:4283",
        categorical=["LNUABS6"],
    )
    store["depth"] = (store["UHDICM"] + store["LHDICM"]) / 2
    fold = ((store["x"] // 5000 + 2 * (store["y"] // 5000)) % 5).values
    known = store["ORCDRC"].notnull().values
    models = {}
    for number in range(5):
        train = known & (fold != number)
        inputs = pi.Inputs([3, "depth"]).fit(store, train)
        target = np.log1p(column(store, "ORCDRC", train))[:, None]
        net = trained(
            lambda: WithDepth(store.sizes["channel"]),
            inputs.arrays(store, train),
            target,
            epochs=12,
            batch=64,
        )
        models[f"fold {number}"] = pi.Model(
            net, inputs, transform="log1p", train=train, rows=fold == number
        )

    result = pi.importance(models, store, pi.Permutation(metric="rmse_transform"))
    table = pi.summary(result, ci=0.95)
    assert table.index[0] == "depth"
    assert table.loc["depth", "ci_low"] > table["ci_high"].iloc[1:].max()
    assert len(table) == 8
    assert "LNUABS6" in table.index
    assert result["n_points"].sum() == known.sum() == 2338 - 249
    for donor in result["donor"].values:
        own, given = store.sel(point=result["point"][donor[0] >= 0]), donor[:, donor[0] >= 0]
        assert (store["SOURCEID"].values[given] != own["SOURCEID"].values).all()


@pytest.fixture(scope="module")
def ebergoetzen(real_data):
    folder = real_data / "ebergoetzen"
    with pytest.warns(pi.PatchimpWarning, match="892"):
        return pi.extract(
            folder / "grid100", folder / "eberg.csv", window=5, categorical=["PRMGEO6", "LNCCOR6"]
        )


def fit_ebergoetzen(store, target, known, outputs, **recipe):
    train = known & (np.random.default_rng(0).random(len(known)) < 0.7)
    inputs = pi.Inputs([3, 5]).fit(store, train)
    arrays = inputs.arrays(store, train)
    net = trained(
        lambda: TwoWindows(store.sizes["channel"], outputs),
        arrays,
        target[train],
        epochs=15,
        batch=64,
        **recipe,
    )
    return net, inputs, train


def test_ebergoetzen_texture_in_one_network(ebergoetzen):
    names = ["SNDMHT_A", "SLTMHT_A", "CLYMHT_A"]
    texture = np.column_stack([column(ebergoetzen, name, slice(None)) for name in names])
    mean, std = np.nanmean(texture, axis=0), np.nanstd(texture, axis=0)
    known = ~np.isnan(texture).any(axis=1)
    net, inputs, train = fit_ebergoetzen(ebergoetzen, (texture - mean) / std, known, 3)
    transform = (lambda values: (values - mean) / std, lambda scores: scores * std + mean)
    result = pi.importance(
        pi.Model(net, inputs, transform=transform, train=train), ebergoetzen, target=names
    )
    assert [pi.summary(result, target=name).index[0] for name in names] == ["PRMGEO6"] * 3


def test_ebergoetzen_soil_types(ebergoetzen):
    codes, labels = ebergoetzen["soiltype"].to_series().factorize(sort=True)
    net, inputs, train = fit_ebergoetzen(
        ebergoetzen, codes, codes >= 0, len(labels), loss=nn.functional.cross_entropy
    )
    result = pi.importance(
        pi.Model(net, inputs, transform="logits", train=train), ebergoetzen, target="soiltype"
    )
    assert list(result["label"]) == list(labels)
    assert pi.summary(result).index[0] == "PRMGEO6"
