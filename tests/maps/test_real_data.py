"""From Ebergötzen's rasters to GeoTIFFs and a figure."""

import numpy as np
import pytest
import rioxarray
from matplotlib import pyplot as plt
from sklearn.ensemble import RandomForestRegressor

import patchimp as pi

LAYERS = ["DEMTOPx", "TWITOPx", "NVILANx", "DEMSRT6", "TIRAST6", "PRMGEO6", "LNCCOR6"]


def forest(store):
    inputs = pi.Inputs([1], layout="table").fit(store)
    model = RandomForestRegressor(20, min_samples_leaf=10, max_features=0.3, random_state=0)
    return pi.Model(
        model.fit(*inputs.arrays(store), np.log(store["SNDMHT_A"])), inputs, transform="log"
    )


def cnn(store, epochs=2):
    from tests.small_cnn import TwoWindows, trained

    inputs, sand = pi.Inputs([3, 5]).fit(store), np.log(store["SNDMHT_A"].values, dtype="float32")
    net = trained(
        lambda: TwoWindows(store.sizes["channel"]),
        inputs.arrays(store),
        sand[:, None],
        epochs=epochs,
    )
    return pi.Model(net, inputs, transform="log")


def mapped(data, train, folder, **options):
    rasters = [next(data.glob(f"grid*/{layer}.tif")) for layer in LAYERS]
    store = pi.extract(rasters, data / "eberg.csv", window=5, target="SNDMHT_A", x="X", y="Y",
                       like="DEMTOPx", categorical=["PRMGEO6", "LNCCOR6"])  # fmt: skip
    store = store.isel(point=store["SNDMHT_A"].values > 0)
    maps = pi.map_attribution(train(store), store, rasters, **options)
    pi.to_geotiff(maps, folder)
    pi.plot_map(maps).figure.savefig(folder / "maps.png")
    return maps


@pytest.mark.filterwarnings("ignore:Of 3,670 points")
@pytest.mark.parametrize("train", [forest, cnn])
def test_ebergoetzen(real_data, tmp_path, train):
    maps = mapped(real_data / "ebergoetzen", train, tmp_path, step=10, method=pi.Shapley(draws=2))
    plt.close()
    read = rioxarray.open_rasterio(tmp_path / "attribution.tif")
    assert (read.shape, read.rio.crs, list(read.long_name)) == ((7, 40, 40), "EPSG:31467", LAYERS)
    total = read.values.sum(axis=0) + maps["mean_prediction"].item()
    np.testing.assert_allclose(np.exp(total), maps["prediction"], 1e-4, equal_nan=False)
    # Sand follows the parent material.
    assert abs(maps["attribution"]).mean(["y", "x"]).idxmax() == "PRMGEO6"
