import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import patchimp as pi
from tests.reference import driver, field

pytestmark = pytest.mark.filterwarnings("ignore:.*are alone")


def profiles(sites, strata):
    table = pd.DataFrame({"x": np.array(sites, float), "y": 0.0, "zone": strata})
    return pi.from_table(table, x="x", y="y")


@given(
    rows=st.lists(st.tuples(st.integers(0, 6), st.sampled_from(["p", "q", None])), max_size=40),
    seed=st.integers(0, 99),
)
def test_a_draw_permutes_each_stratum_and_avoids_the_own_location(rows, seed):
    sites, zones = map(np.array, zip(*rows, (8, "r"), (9, "r"), strict=True))
    donors = pi.donors(profiles(sites, zones), draws=7, within="zone", seed=seed).values
    own = np.arange(len(sites))
    fewest_alone = pd.isna(zones).sum()
    for zone in "pqr":
        counts = np.bincount(sites[zones == zone], minlength=1)
        fewest_alone += max(0, 2 * counts.max() - counts.sum())
    for draw in donors:
        assert sorted(draw) == list(own)
        assert list(zones[draw]) == list(zones)
        assert ((sites[draw] != sites) | (draw == own)).all()
        assert (draw == own).sum() == fewest_alone


@pytest.mark.parametrize("within", [None, 20])
def test_the_first_five_of_ten_draws_are_a_run_of_five(within):
    store = field()
    ten, five = (pi.donors(store, draws=n, within=within) for n in (10, 5))
    np.testing.assert_array_equal(ten[:5], five)


def test_donors_follow_the_seed_and_rows_but_not_their_order():
    store = field()
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    drawn = pi.donors(store, within=50)
    assert pi.donors(store.sortby("soc"), within=50).sortby("point").equals(drawn)
    assert not pi.donors(store, within=50, seed=1).equals(drawn)
    result = pi.importance(driver, store, pi.Permutation(within=50), features="b")
    np.testing.assert_array_equal(result["donor"][0], drawn)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_blocks_are_floored_squares():
    store = field(200)
    store = store.assign_coords(x=store.x - 50)
    donors = pi.donors(store, within=25).values
    for axis in "xy":
        block = np.floor(store[axis].values / 25)
        assert (block[donors] == block).all()


def test_labels_and_a_column_give_the_same_donors():
    store = field(zone=list("abc") * 20)
    assert pi.donors(store, within=store["zone"].values).equals(pi.donors(store, within="zone"))


def test_every_other_row_is_as_likely_a_donor():
    store = field(6)
    drawn = np.array([pi.donors(store, draws=7, seed=seed).values[:, 0] for seed in range(200)])
    counts = np.bincount(drawn.ravel())
    assert counts[0] == 0
    assert np.abs(counts[1:] / 280 - 1).max() < 0.15


def test_a_block_with_one_profile_is_alone():
    store = profiles([1] * 6 + list(range(100, 130)), "z").assign(depth=("point", np.arange(36.0)))
    model = pi.Model(lambda depth: depth, pi.Inputs(["depth"]))
    result = pi.permutation_importance(model, store, target=np.arange(36.0), within=50)
    assert result["n_alone"].item() == 6


def test_depth_is_shuffled_across_sorted_profiles():
    depth = np.tile(np.arange(6.0), 80)
    donors = pi.donors(profiles(np.repeat(np.arange(80), 6), "z")).values
    assert np.mean((depth[donors] - depth) ** 2) == pytest.approx(2 * depth.var(), rel=0.1)


def test_many_alone_warn_and_all_alone_is_an_error():
    with pytest.warns(pi.PatchimpWarning, match=r"\d+ of the 60 scored points are alone"):
        pi.donors(field(), within=10)
    with pytest.raises(pi.PatchimpError, match="All 60 scored points are alone"):
        pi.donors(field(), within=1e-3)


def test_given_donors_are_labels():
    store = field().isel(point=slice(10, None))
    donors = np.roll(store["point"].values, 3)[None]
    result = pi.permutation_importance(driver, store, donors=donors)
    np.testing.assert_array_equal(result["donor"][0], donors)
    with pytest.raises(pi.PatchimpError, match="labels, not positions"):
        pi.permutation_importance(driver, store, donors=donors - 10)
