import numpy as np
import pandas as pd
import pytest

import patchimp as pi
from tests.reference import driver, field, of


def with_classes(names=("geo_1", "geo_2", "geo_3")):
    store = field(channels=["a", "b", *names])
    classes = np.random.default_rng(0).integers(0, 3, (60, 1, 5, 5))
    store["patches"].values[:, 2:5] = classes == np.arange(3)[:, None, None]
    return store


@pytest.mark.parametrize("lazy", [False, True])
def test_ready_made_one_hot_channels_are_joined_and_still_sum_to_one(lazy):
    def predict(x):
        assert (x[:, 2:].sum(axis=1) == 1).all()
        return driver(x) + 0.1 * x[:, 3, 0, 0]

    store = with_classes()
    with pytest.warns(pi.PatchimpWarning, match="joined as the one-hot feature 'geo'"):
        result = pi.importance(predict, store.chunk(point=7) if lazy else store)
    assert list(result["feature"]) == ["a", "b", "geo"]


def test_channels_that_overlap_in_one_late_cell_are_not_joined():
    store = with_classes()
    store["patches"].values[-1, 2:, 0, 0] = 1
    assert pi.importance(driver, store).sizes["feature"] == 5


def test_dummy_columns_of_a_table_are_joined_by_their_whole_prefix():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {name: random.choice(["a b", "c_d", "e"], 50) for name in ("land_use", "land_form")}
    )
    table = pd.get_dummies(table).assign(land_use_age=random.random(50))
    with pytest.warns(pi.PatchimpWarning, match="one-hot"):
        result = pi.importance(
            lambda t: t["land_use_age"], table, target=table["land_use_age"].values
        )
    assert list(result["feature"]) == ["land_use", "land_form", "land_use_age"]


def test_a_group_is_swapped_from_one_donor_and_leaves_the_rest():
    store = field(channels=["NDVI", "DVI", "RVI", "slope"])
    result = pi.importance(driver, store, groups={"vegetation": ["NDVI", "?VI"]})
    assert list(result["feature"]) == ["vegetation", "slope"]
    from_donor = driver(store["patches"].values)[result["donor"][0]]
    np.testing.assert_allclose(result["prediction"][0, 0], from_donor, atol=1e-6)


def test_splitting_a_categorical_warns():
    store = with_classes().assign_coords(feature=("channel", ["a", "b", "geo", "geo", "geo"]))
    with pytest.warns(pi.PatchimpWarning, match="splits the categorical 'geo'"):
        pi.importance(driver, store, groups={"rock": ["geo_1"]})


def test_a_subset_has_the_values_of_the_whole():
    store = field()
    subset = pi.importance(driver, store, features=["b", "a"])
    np.testing.assert_allclose(of(subset), of(pi.importance(driver, store))[[1, 0]], atol=1e-7)


def test_a_feature_that_one_model_does_not_receive_is_zero_for_it():
    narrow = pi.Model(driver, pi.Inputs(channels=["a", "b"]))
    result = pi.importance([narrow, lambda x: driver(x) + x[:, 2, 0, 0] / 4], field())
    assert (of(result, model=0)[2] == 0).all()
    assert (of(result, model=1)[2] != 0).all()


def test_proposed_groups_hold_only_features_that_all_correlate():
    store = field(200, channels=["a", "b", "c", "d", "e"])
    patches = store["patches"].values
    patches[:, 2] = -np.exp(patches[:, 0])
    patches[:, 3] = patches[:, 1] + 0.8 * patches[:, 3]
    assert pi.propose_groups(store, threshold=0.9) == {"a + c": ["a", "c"]}
    groups = pi.propose_groups(store, threshold=0.6)
    assert list(groups.values()) == [["a", "c"], ["b", "d"]]
    assert list(pi.summary(pi.importance(driver, store, groups=groups)).index) == [
        "a + c",
        "b + d",
        "e",
    ]


def test_the_distance_to_a_donor_shrinks_within_blocks():
    store = field(400)
    anywhere, near = (pi.permutation_importance(driver, store, within=size) for size in (None, 25))
    donors = near["donor"].values[0]
    steps = np.hypot(*(store[axis].values[donors] - store[axis].values for axis in "xy"))
    assert near["donor_distance"].item() == pytest.approx(np.median(steps))
    assert anywhere["donor_distance"].item() == pytest.approx(51.2, rel=0.1)


def test_one_set_of_groups_serves_a_model_of_fewer_layers():
    store = field(channels=["dem", "ndvi", "slope", "rain"])
    model = pi.Model(driver, pi.Inputs(channels=["dem", "ndvi"]))
    themes = {"terrain": ["dem", "slope"], "climate": "rai?"}
    grouped, plain = pi.importance(model, store, groups=themes), pi.importance(model, store)
    assert list(grouped["feature"].values) == ["terrain", "ndvi"]
    np.testing.assert_array_equal(grouped["importance"], plain["importance"])
    with pytest.raises(pi.PatchimpError, match=r"Unknown feature 'slop'\. Did you mean 'slope'"):
        pi.importance(model, store, groups={"terrain": ["dem", "slop"]})
