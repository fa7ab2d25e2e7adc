"""What `describe` finds among layers and points."""

import numpy as np
import pandas as pd
import pytest
import rasterio

import patchimp as pi
from patchimp._store import storage
from tests.rasters.synthetic import at, field, layer

POINTS = at(*np.random.default_rng(0).permutation(list(np.ndindex(20, 30)))[:60])


def test_rounded_quantities_are_not_taken_for_classes():
    drawn = np.random.default_rng(0).choice
    quantities = {"celsius": field() // 100, "frost": field() // 400 - 3}
    quantities["kelvin"] = drawn(range(275, 300), (20, 30))
    classes = {"soil": drawn(range(1, 12), (20, 30)), "cover": drawn([11, 21, 22, 41], (20, 30))}
    classes["zone"] = field() // 700 + 1
    rasters = {name: layer(values) for name, values in (quantities | classes).items()}
    table = pi.describe(pi.extract(rasters, POINTS, window=3)).layers
    assert table.index[table["looks_categorical"]].tolist() == list(classes)


@pytest.mark.parametrize(
    ("folder", "classes"),
    [
        ("ebergoetzen/grid100", ["LNCCOR6", "PRMGEO6"]),
        ("ebergoetzen/grid25", ["HBTSOLx"]),
        ("edgeroi/grid100", ["LNUABS6"]),
        ("edgeroi/grid250", ["PMTGEO5"]),
        ("vindum/cov", []),
    ],
)
def test_real_layers(real_data, folder, classes):
    with rasterio.open(min((real_data / folder).glob("*.tif"))) as file:
        x, y = file.xy(*np.random.default_rng(0).integers(0, file.shape, (200, 2)).T)
    store = pi.extract(real_data / folder, pd.DataFrame({"x": x, "y": y}), window=5)
    table = pi.describe(store).layers
    assert table.index[table["looks_categorical"]].tolist() == classes
    assert not table["duplicate_of"].any()


def test_duplicate_layers_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_BYTES", 2000)
    values = {"dem": field(), "flipped": field()[::-1], "copy": field()}
    values |= {"soil": field() % 3, "renumbered": 9 - field() % 3, "zone": field() // 700}
    rasters, classes = {n: layer(v) for n, v in values.items()}, ["soil", "renumbered", "zone"]
    store = pi.extract(rasters, POINTS, window=3, categorical=classes, out=tmp_path / "s.zarr")
    for form in (store, store.compute(), store.isel(point=slice(1, None))):
        assert "every point: copy (as dem), renumbered (as soil)\n" in f"{pi.describe(form)}\n"


def test_points_with_a_target_that_share_a_cell_are_counted():
    points = at((5, 7), (9, 9), (5.3, 7.2), (9, 9), (1, 1)).assign(clay=[1, 2, 3, np.nan, 5])
    store = pi.extract(layer(), points, window=3, target="clay")
    assert "2 in 1 of the cells (point 0, 2)" in str(pi.describe(store))
    assert "share a cell" not in str(pi.describe(store.isel(point=[0, 1, 4])))


def test_a_column_of_bytes_is_described():
    table = pd.DataFrame({"wkb": [b"\x01\xff", b"\x01\xfe", None], "clay": ["1", "2", "<1"]})
    assert "mostly numbers: clay ('<1')" in str(pi.describe(pi.from_table(table)))


def test_undeclared_codes_at_both_ends_of_a_layer_are_named():
    patches = np.array([-9999, 1.5, 2.5, 65535]).reshape(4, 1, 1, 1)
    report = pi.describe(pi.from_arrays(patches, channels=["raw"]))
    assert "does not declare: raw (-9999, 65535)" in str(report)
