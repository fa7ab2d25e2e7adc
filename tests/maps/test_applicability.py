"""The area of applicability, against R's CAST and against a loop."""

import json

import dask
import numpy as np
import pandas as pd
import pytest
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import xarray as xr

import patchimp as pi
from patchimp._maps.applicability import VARIABLES, plan
from tests.maps.support import centres

QUICK = pi.Shapley(draws=2)
SIDE = 14


def as_rasters(layers):
    """Make rasters with cells of 10 m from (row, col) arrays, by name."""
    height, width = np.shape(next(iter(layers.values())))
    coords = {"y": 6e6 + 5 - 10.0 * np.arange(height), "x": 5e5 + 5 + 10.0 * np.arange(width)}
    variables = {name: (("y", "x"), np.array(cells, np.float32)) for name, cells in layers.items()}
    return xr.Dataset(variables, coords).rio.write_crs("EPSG:32632")


def map_of_rows(models, store, cells, **options):
    """Map the rows of a table as if each were a cell, and return their variables as a table."""
    rasters = as_rasters({name: [column] * 2 for name, column in pd.DataFrame(cells).items()})
    maps = pi.map_attribution(models, store, rasters, QUICK, **options)
    return maps[list(VARIABLES)].isel(y=0).to_pandas().reset_index(drop=True), maps.attrs


def fold_models(predictor, folds):
    return [pi.Model(predictor, train=np.asarray(folds) != fold) for fold in np.unique(folds)]


def row_sums(table):
    return table.sum(axis=1)


def weights_of(attrs):
    return json.loads(attrs["applicability_weights"])


def names_of(most_dissimilar, attrs):
    features = json.loads(attrs["applicability_features"])
    return [None if np.isnan(number) else features[int(number)] for number in most_dissimilar]


@pytest.fixture(scope="module")
def table():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=list("abc"))


@pytest.fixture(scope="module")
def scene():
    """Rasters with classes and a layer with gaps, and a store of some of their cells."""
    rng = np.random.default_rng(1)
    rain = rng.normal(700, 100, (SIDE, SIDE))
    rain[rng.random(rain.shape) < 0.15] = np.nan
    slope, rock = rng.gamma(2, size=rain.shape), rng.integers(1, 4, rain.shape)
    slope[-2, 3] = 30  # a cliff, far from the points
    rasters = as_rasters({"rain": rain, "rock": rock, "slope": slope})
    points = centres(rasters.isel(y=slice(1, -3), x=slice(1, -1))).sample(60, random_state=0)
    points = points.assign(fold=np.arange(60) % 4).reset_index(drop=True)
    return rasters, pi.extract(rasters, points, window=3, categorical="rock")


def of_patches(patches):
    known = np.nan_to_num(patches, nan=1)
    return known[:, 0, 1, 1] / 100 + known[:, 1].mean(axis=(1, 2)) + known[:, 4, 1, 1]


@pytest.mark.parametrize("case", ["folds", "weights_folds"])
def test_it_equals_cast(real_data, case):
    folder = real_data / "applicability"
    if not folder.is_dir():
        pytest.skip("CAST's reference values are not among the data.")
    train, new = pd.read_csv(folder / "train.csv"), pd.read_csv(folder / "new.csv")
    layers = list(train.filter(regex=r"bio\d"))
    weights = pd.read_csv(folder / "weights.csv").loc[0, layers]
    if case == "folds":
        weights = dict.fromkeys(layers, 1)
    is_whole = new[layers].notna().all(axis=1).to_numpy()
    models = fold_models(row_sums, train["fold"])
    cells, attrs = map_of_rows(models, train[layers], new[layers][is_whole], applicability=weights)

    expected = pd.read_csv(folder / "aoa_new.csv")[is_whole]
    threshold = pd.read_csv(folder / "aoa_summary.csv", index_col="case").loc[case, "threshold"]
    np.testing.assert_allclose(cells["dissimilarity"], expected[f"{case}.DI"], rtol=1e-6)
    np.testing.assert_array_equal(cells["applicable"], expected[f"{case}.AOA"])
    assert attrs["threshold"] == pytest.approx(threshold, rel=1e-6)


def looped_positions(patches, training, channels_of, weights):
    """Return each layer's (row, axis) positions, one trait at a time."""

    def traits(cells, channels):
        of_channels = cells[:, channels].astype(float)
        return np.hstack([of_channels[:, :, 1, 1], np.nanmean(of_channels, axis=(2, 3))]).T

    positions = {}
    for layer, channels in channels_of.items():
        known = traits(training, channels)
        factor = weights[layer] / np.sqrt(np.nanvar(known, axis=1).sum())
        axes = []
        for trait, of_training in zip(traits(patches, channels), known, strict=True):
            axes.append(np.where(np.isnan(trait), np.nanmean(of_training), trait) * factor)
            axes.append(np.isnan(trait) * np.nanstd(of_training) * factor)
        positions[layer] = np.column_stack(axes)
    return positions


@pytest.mark.parametrize("weights", [True, {"rain": 2, "rock": 1, "slope": 0.5}])
def test_patches_with_gaps_and_classes_equal_a_loop(scene, weights):
    rasters, store = scene
    folds = store["fold"].values
    models = fold_models(of_patches, folds)
    maps = pi.map_attribution(models, store, rasters, QUICK, applicability=weights)
    maps = maps.isel(y=slice(1, -1), x=slice(1, -1))
    training = store["patches"].values
    everywhere = pi.extract(rasters, centres(maps), window=3, categorical="rock")["patches"].values
    channels_of = {"rain": [0], "rock": [1, 2, 3], "slope": [4]}
    weights = weights_of(maps.attrs) if weights is True else weights
    points = looped_positions(training, training, channels_of, weights)
    cells = looped_positions(everywhere, training, channels_of, weights)

    def squares(rows, row):
        return np.array([np.square(points[name] - rows[name][row]).sum(axis=1) for name in rows])

    apart = np.sqrt([squares(points, row).sum(axis=0) for row in range(len(folds))])
    mean_distance = apart[~np.eye(len(folds), dtype=bool)].mean()
    held_out = [apart[row, folds != fold].min() / mean_distance for row, fold in enumerate(folds)]
    low, high = np.quantile(held_out, [0.25, 0.75])
    threshold = min(high + 1.5 * (high - low), max(held_out))
    assert maps.attrs["threshold"] == pytest.approx(threshold, rel=1e-5)
    assert maps.attrs["applicability_folds"] == "4 folds"

    lowest, highest = np.nanquantile(training[:, :, 1, 1], [0, 1], axis=0)
    mapped = maps[list(VARIABLES)].to_dataframe(["y", "x"])
    for row, cell in enumerate(mapped.itertuples()):
        by_layer = squares(cells, row)
        to_nearest = by_layer[:, by_layer.sum(axis=0).argmin()]
        index = np.sqrt(to_nearest.sum()) / mean_distance
        centre = everywhere[row, :, 1, 1]
        assert cell.dissimilarity == pytest.approx(index, abs=1e-5)
        assert cell.applicable == (index <= threshold)
        np.testing.assert_equal(cell.most_dissimilar, to_nearest.argmax() if index else np.nan)
        assert cell.n_out_of_range == ((centre < lowest) | (centre > highest)).sum()
    assert (mapped["dissimilarity"] == 0).sum() == len(folds)
    assert mapped["n_out_of_range"].any()
    assert not mapped["applicable"].all()


def test_layers_count_as_the_models_respond_to_them(table):
    def model(rows):
        return 4 * rows["a"] + 2 * rows["b"] + 0.1 * rows["c"]

    cells, attrs = map_of_rows(model, table, {"a": [0, 0, 9], "b": [0, 0, 0], "c": [0, 50, 0]})
    expected = 0.5 * table["b"].std() / table["a"].std()
    assert weights_of(attrs) == {"a": 1, "b": pytest.approx(expected, rel=0.1), "c": 0}
    assert cells["applicable"].tolist() == [True, True, False]
    assert cells["n_out_of_range"].tolist() == [0, 1, 1]


def test_every_model_and_every_output_counts(table):
    def two_outputs(rows):
        return np.column_stack([1000 * rows["a"], rows["b"]])

    targets = table[["a", "b"]].add_prefix("target_")
    _, attrs = map_of_rows(two_outputs, table, table[:2], target=targets)
    assert weights_of(attrs) == {"a": pytest.approx(1), "b": pytest.approx(1), "c": 0}
    models = [pi.Model(lambda rows: rows["a"], ensemble_weight=4), lambda rows: rows["c"]]
    _, attrs = map_of_rows(models, table, table[:2])
    expected = 0.5 * table["c"].std() / table["a"].std()
    assert weights_of(attrs) == {"a": 1, "b": 0, "c": pytest.approx(expected, rel=0.1)}


def test_groups_and_features_change_only_the_names(table):
    new = {"a": [9, 0, 0], "b": [0, 9, 0], "c": [0, 0, 9]}
    plain, _ = map_of_rows(row_sums, table, new)
    cells, attrs = map_of_rows(row_sums, table, new, groups={"ab": ["a", "b"]}, features="c")
    np.testing.assert_array_equal(cells["dissimilarity"], plain["dissimilarity"])
    assert names_of(cells["most_dissimilar"], attrs) == ["ab", "ab", "c"]
    assert cells["most_dissimilar"][2] == 0

    options = {"groups": {"ab": ["a", "b"]}, "applicability": {"ab": 1, "c": 1}}
    _, attrs = map_of_rows(row_sums, table, new, **options)
    assert weights_of(attrs) == pytest.approx({"a": 0.5**0.5, "b": 0.5**0.5, "c": 1})


def test_a_model_may_refuse_the_swap_of_one_layer_of_a_group(table):
    def needs_order(rows):
        if (rows["high"] < rows["low"]).any():
            raise ValueError("The maximum is below the minimum.")
        return rows["c"]

    ordered = pd.DataFrame({"low": table["a"], "high": table["a"] + 0.1, "c": table["c"]})
    groups = {"range": ["low", "high"]}
    _, attrs = map_of_rows(needs_order, ordered, ordered[:2], groups=groups)
    assert weights_of(attrs) == {"low": 1, "high": 1, "c": 1}


@pytest.mark.filterwarnings("ignore::patchimp.PatchimpWarning")
@pytest.mark.parametrize("has_channel", [True, False])
def test_a_class_that_training_never_met_is_not_applicable(scene, has_channel):
    rasters, store = scene
    points = store[["x", "y"]].to_pandas()[["x", "y"]]
    classes = [1, 2, 3, 7] if has_channel else [1, 2, 3]
    store = pi.extract(rasters[["rock", "slope"]], points, window=1, categorical={"rock": classes})
    rock = rasters["rock"].where(rasters["x"] != rasters["x"][5], 7)
    maps = pi.map_attribution(lambda x: x[:, -1, 0, 0], store, rasters.assign(rock=rock), QUICK)
    is_new = (rock == 7).values
    is_near = (maps["dissimilarity"] <= maps.attrs["threshold"]).values
    assert is_near[is_new].any()
    np.testing.assert_array_equal(maps["applicable"], is_near & ~is_new)
    assert set(names_of(maps["most_dissimilar"].values[is_new], maps.attrs)) == {"rock"}
    assert (maps["n_out_of_range"].values[is_new] >= 1).all()


@pytest.mark.filterwarnings("ignore::patchimp.PatchimpWarning")
def test_classes_of_a_table_are_met_only_in_training_rows(table):
    soil = np.arange(len(table)) % 3
    new = {"a": table["a"][:3], "soil": [0, 1, 2]}
    model = pi.Model(lambda rows: rows["a"], train=soil < 2)
    cells, _ = map_of_rows(model, table[["a"]].assign(soil=pd.Categorical(soil)), new)
    assert cells["applicable"].tolist() == [True, True, False]

    # Without the reference class's column, a row of zeros is a class that was met.
    flags = pd.get_dummies(soil, prefix="soil", drop_first=True, dtype=float)
    one_hot = table[["a"]].join(flags)
    cells, attrs = map_of_rows(model, one_hot, one_hot[:3])
    assert cells["applicable"].tolist() == [True, True, False]
    assert list(weights_of(attrs)) == ["a", "soil"]


def test_the_training_points_come_from_the_models(table):
    is_early = np.arange(len(table)) < 80
    target = np.where(is_early, table["a"], np.nan)
    calls = [
        (pi.Model(row_sums, train=is_early), {}),
        (pi.Model(row_sums, rows=~is_early), {}),
        (row_sums, {"target": target}),
        (pi.Model(row_sums, train=is_early), {"rows": ~is_early}),
    ]
    for model, options in calls:
        cells, attrs = map_of_rows(model, table, table, **options)
        np.testing.assert_array_equal(cells["dissimilarity"] == 0, is_early)
        assert (attrs["training_points"], attrs["applicability_folds"]) == (80, "20 random groups")


def test_training_rows_that_the_model_refuses_do_not_spoil_the_weights(table):
    def refuses_large(rows):
        if (rows["b"] > 1).any():
            raise ValueError("Too large.")
        return rows["a"]

    is_accepted = (table["b"] <= 1).to_numpy()
    _, attrs = map_of_rows(refuses_large, table, table[is_accepted], rows=is_accepted)
    assert weights_of(attrs) == {"a": 1, "b": 0, "c": 0}


@pytest.mark.slow
def test_without_folds_the_points_of_a_plot_are_held_out_together():
    rng = np.random.default_rng(2)
    plot = np.arange(20).repeat(5)
    points = pd.DataFrame({"a": rng.normal(size=20)[plot] + rng.normal(0, 1e-3, 100)})
    rasters = as_rasters({"a": points["a"].to_numpy().reshape(20, 5).repeat(10, axis=0)})
    points = points.join(centres(rasters.isel(y=slice(None, None, 10))))
    store = pi.from_table(points, x="x", y="y", crs="EPSG:32632")
    model = pi.Model(row_sums, pi.Inputs(["a"], layout="table"))
    by_plot = [pi.Model(row_sums, model.inputs, train=plot != number) for number in range(20)]
    maps, expected = (pi.map_attribution(m, store, rasters, QUICK) for m in (model, by_plot))
    assert maps.attrs["applicability_folds"] == "20 compact groups"
    assert maps.attrs["threshold"] == expected.attrs["threshold"] > 0.05


def test_many_training_points_are_sampled_but_their_ranges_are_whole(table, monkeypatch):
    monkeypatch.setattr(plan, "MOST_POINTS", 50)
    monkeypatch.setattr(plan, "TASK_BYTES", 1000)
    cells, attrs = map_of_rows(row_sums, table, table)
    assert attrs["training_points"] == (cells["dissimilarity"] == 0).sum() == 50
    assert not cells["n_out_of_range"].any()
    assert cells["applicable"].mean() > 0.85


def test_constant_layers_and_models_give_numbers(table):
    constant = table.assign(c=1.5)
    cells, _ = map_of_rows(lambda rows: 0 * rows["a"], constant, constant[:2].assign(c=[1.5, 2]))
    assert cells["dissimilarity"].tolist() == [0, 0]
    assert cells["n_out_of_range"].tolist() == [0, 1]
    cells, attrs = map_of_rows(row_sums, constant, constant[:2], applicability={"c": 1})
    assert attrs["threshold"] == 0
    assert cells["applicable"].all()


def test_blank_cells_have_no_applicability_and_it_can_be_left_out(table):
    cells, _ = map_of_rows(row_sums, table, table[:2].reindex([0, -1, 1]))
    assert cells["applicable"].tolist() == [True, False, True]
    assert cells.loc[1, ["dissimilarity", "most_dissimilar", "n_out_of_range"]].isna().all()
    rasters = as_rasters({name: [column[:2]] * 2 for name, column in table.items()})
    maps = pi.map_attribution(row_sums, table, rasters, QUICK, applicability=False)
    assert not {*VARIABLES, "threshold"} & {*maps.variables, *maps.attrs}


@pytest.mark.parametrize(
    ("applicability", "message"),
    [
        ("yes", "must be True, False, or a weight"),
        ({"aa": 1}, "Did you mean 'a'"),
        ({"a": np.nan}, "finite number"),
        ({"a": -1, "b": 0}, "No weight"),
    ],
)
def test_bad_weights_are_refused(table, applicability, message):
    with pytest.raises(pi.PatchimpError, match=message):
        map_of_rows(row_sums, table, table[:2], applicability=applicability)


def test_it_is_the_same_in_part_on_a_cluster_and_in_a_folder(scene, cluster, tmp_path):
    rasters, store = scene
    models, out = fold_models(of_patches, store["fold"].values), tmp_path / "maps.zarr"
    expected = pi.map_attribution(models, store, rasters, QUICK)
    with dask.config.set(scheduler=cluster), cluster.as_current():
        pi.map_attribution(models, store, rasters, QUICK, step=2, out=out)
    again = pi.map_attribution(models, store, rasters, QUICK, step=2, out=out)
    assert again.attrs["threshold"] == expected.attrs["threshold"]
    expected = expected.sel(x=again["x"], y=again["y"])
    for name in VARIABLES:
        assert again[name].dtype == expected[name].dtype
        np.testing.assert_array_equal(again[name], expected[name])

    other_folds = fold_models(of_patches, np.arange(60) // 15)
    with pytest.raises(pi.PatchimpError, match="the training points or their folds"):
        pi.map_attribution(other_folds, store, rasters, QUICK, step=2, out=out)
    with pytest.raises(pi.PatchimpError, match="applicability"):
        pi.map_attribution(models, store, rasters, QUICK, step=2, out=out, applicability=False)
