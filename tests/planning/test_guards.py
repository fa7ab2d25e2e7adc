"""Bad arguments and untrustworthy models get a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import patchimp as pi
from tests.reference import driver, field

STORE = field(channels=["slope", "ndvi", "twi"], zone=list("abc") * 20)
BINARY = STORE["soc"].values > 0


def never(*_):
    raise AssertionError("the model was called")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws must be a whole number"),
        ({"draws": 2.5}, "not 2.5"),
        ({"draws": 10**6}, "to 10,000"),
        ({"seed": None}, "seed must be"),
        ({"within": -5}, "positive block size"),
        ({"within": 5, "fill": "mean"}, "`within` has no meaning"),
        ({"within": "zoen"}, "Did you mean 'zone'"),
        ({"within": [1, 2, 3]}, "each of the data's 60 points"),
        ({"fill": "means"}, "Did you mean 'mean'"),
        ({"fill": "mean"}, "needs the training means"),
        ({"features": ["NDVI"]}, "Did you mean 'ndvi'"),
        ({"features": []}, "is empty"),
        ({"groups": {"g": ["slop"]}}, "Did you mean 'slope'"),
        ({"groups": {"twi": ["slope"]}}, "name of a feature"),
        ({"groups": ["slope"]}, "must map"),
        ({"metric": "rsme"}, "Did you mean 'rmse'"),
        ({"metric": "auc"}, "continuous target"),
        ({"target": "sco"}, "Did you mean 'soc'"),
        ({"target": ["soc", "zone"]}, "cannot share a run"),
        ({"target": BINARY, "rows": BINARY}, "at most one class"),
        ({"target": np.full(60, 2.0)}, "at most one value"),
        ({"rows": {"zone": "d"}}, "matches no row"),
        ({"rows": np.zeros(60, bool)}, "selects none"),
        ({"rows": [0, 60]}, "from 0 to 59"),
        ({"rows": BINARY.astype(int)}, "looks like a mask"),
        ({"rows": [3]}, "at least 2"),
        ({"weights": -np.ones(60)}, "not negative"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"accelerate": "yes"}, "must be True, False or"),
        ({"donors": [[0, 1]]}, "2 columns"),
        ({"drwas": 3}, "Did you mean 'draws'"),
        ({"out": "x.zarr", "compute": False}, "cannot be lazy"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    with pytest.raises(pi.PatchimpError, match=message) as raised:
        pi.permutation_importance(never, STORE, **options)
    assert "was called" not in str(raised.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pi.Model(never, pi.Inputs([7])), "store's window is 5"),
        (lambda: pi.Model(never, pi.Inputs([0])), "A window must be"),
        (lambda: pi.Model(never, pi.Inputs([3, "soc"])), "target 'soc' is among"),
        (lambda: pi.Model(never, pi.Inputs([3, "zone"])), "holds text"),
        (lambda: pi.Model(never, pi.Inputs(channels=["TWI"])), "Did you mean 'twi'"),
        (lambda: pi.Model(never, pi.Inputs(mean=[1, 2])), "has 2 values"),
        (lambda: pi.Model(never, pi.Inputs(mean={"slop": 2})), "Did you mean 'slope'"),
        (lambda: pi.Model(never, pi.Inputs(std=0)), "above 0"),
        (lambda: pi.Model(never, [3, 5]), "must be an Inputs"),
        (lambda: pi.Model(never, transform="log"), "not finite"),
        (lambda: pi.Model(never, transform="log1"), "Did you mean 'log"),
        (lambda: pi.Model(never, clip=(3, 1)), "low below high"),
        (lambda: pi.Model(never, train=np.ones(60, bool)), "none is left"),
        (lambda: pi.Model(never, device="cuda"), "for PyTorch"),
        (lambda: 42, "Cannot predict with 42"),
        (list, "is empty"),
    ],
)
def test_bad_models_are_refused_before_any_work(make, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.importance(make(), STORE)


def test_integers_are_refused_once_they_are_ambiguous():
    subset = STORE.isel(point=slice(5, None))
    with pytest.raises(pi.PatchimpError, match="positions and `point` labels differ"):
        pi.importance(never, subset, rows=[5, 6, 7])
    assert list(pi.importance(driver, subset, rows={"point": [5, 6, 9]})["point"]) == [5, 6, 9]


def test_a_result_beyond_memory_is_refused():
    table = pd.DataFrame(np.zeros((20_000, 200)) + np.arange(20_000)[:, None])
    with pytest.raises(pi.PatchimpError, match="Pass out="):
        pi.permutation_importance([never] * 30, table, target=0, draws=5000)


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (
            lambda x: driver(x) + np.random.default_rng().normal(size=len(x)),
            None,
            "not deterministic",
        ),
        (lambda x: driver(x - x.mean(axis=0)), None, "depends on the batch"),
        (lambda x: driver(x / x.max()), None, "depends on the batch"),
        (lambda x: driver(x / x.min()), None, "depends on the batch"),
        (
            lambda x: np.where(x[:, 0, 0, 0] == STORE.patches.values[50, 0, 0, 0], np.nan, 1),
            None,
            "'net' gives non-finite .* points 50,",
        ),
        (lambda x: x[:, 0], None, r"shape \(32, 5, 5\)"),
        (lambda x: x[:, 0, 0], None, "5 values a row"),
        (lambda x: driver(x)[None], None, r"shape \(1, 32\)"),
        (lambda x: x[:, 9], None, r"failed on an array shaped \(32, 3, 5, 5\)"),
        (lambda x: {"p": driver(x), "q": driver(x)}, None, "same names"),
        (driver, BINARY, "outside 0 to 1 at points .*'scores'.*'logits'"),
        (lambda x: np.c_[-driver(x), driver(x)], BINARY, "not to 1"),
        (lambda x: np.where(driver(x) > 0, "a", "b"), "zone", "rather than their labels"),
        (pi.Model(never, classes=[1, 2, 3]), "zone", "the model's classes are 1, 2, 3"),
        (pi.Model(lambda x: 1e3 * driver(x), transform="log"), np.arange(1, 61), "`clip`"),
    ],
)
def test_outputs_that_cannot_be_trusted(model, target, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.importance({"net": model}, STORE, target=target)


def test_a_model_that_raises_mid_run_leaves_the_data_alone():
    store = field(200)
    before = store.copy(deep=True)

    def fragile(x):
        if (x[:, 0, 0, 0] == before["patches"].values[-1, 0, 0, 0]).any():
            x[:] = 0
            raise ZeroDivisionError
        return driver(x)

    with pytest.raises(ZeroDivisionError):
        pi.importance(fragile, store)
    assert store.identical(before)


@pytest.mark.parametrize("wrong_row", [0, 59])
def test_expected_outputs_must_come_back(wrong_row):
    expected = driver(STORE["patches"].values)
    assert pi.importance(pi.Model(driver, expected=expected * 1.00001), STORE).sizes["point"] == 60
    expected[wrong_row] += 0.01
    with pytest.raises(pi.PatchimpError, match=f"reproduce `expected` at points {wrong_row}:"):
        pi.importance(pi.Model(driver, expected=expected), STORE)


def test_expected_outputs_follow_shuffled_rows():
    rows = np.random.default_rng(0).permutation(60)[:50]
    expected = driver(STORE["patches"].values[rows])
    assert pi.importance(pi.Model(driver, rows=rows, expected=expected), STORE).n_points == 50
    for wrong in (expected[::-1], expected[np.argsort(rows)]):
        with pytest.raises(pi.PatchimpError, match=r"reproduce `expected`.*order of `rows`"):
            pi.importance(pi.Model(driver, rows=rows, expected=wrong), STORE)


def test_a_frames_index_names_rows_by_label_and_is_never_taken_out_of_order():
    unsorted = pd.DataFrame({"a": np.random.default_rng(0).normal(size=40)}).eval("t = 2 * a")
    table = unsorted.sort_values("a")
    model = pi.Model(lambda rows: 2 * rows["a"], train=unsorted.index[:25])
    result = pi.importance(model, table, target="t")
    assert sorted(result["observed"].values) == sorted(unsorted["t"][25:])
    for argument, values in (("target", "t"), ("weights", "t"), ("rows", "t > 0")):
        with pytest.raises(pi.PatchimpError, match=f"`{argument}` has the table's index"):
            pi.importance(never, table, **{"target": "t", argument: unsorted.eval(values)})


def test_joined_stores_forget_the_first_ones_index():
    table = pd.DataFrame({"a": np.arange(20.0)}, index=np.arange(20) * 7).eval("t = a")
    store = pi.from_table(table, target="t")
    joined = xr.concat([store, store.assign_coords(point=range(20, 40))], "point")
    assert pi.importance(lambda rows: rows["a"], joined).sizes["point"] == 40


def test_a_misspelt_value_among_others_is_reported():
    with pytest.warns(pi.PatchimpWarning, match="No row has 'B' in 'zone'"):
        pi.importance(driver, STORE, rows={"zone": ["a", "B"]})


def test_a_bare_array_with_its_channels_last_is_not_read_the_other_way():
    with pytest.raises(pi.PatchimpError, match="channels were last"):
        pi.importance(never, np.zeros((60, 5, 5, 3)), target=np.arange(60.0))


def test_clip_takes_any_pair_of_numbers():
    bounds = STORE["soc"].quantile([0.1, 0.9])
    for clip in (bounds.values, tuple(bounds)):
        result = pi.importance(pi.Model(driver, clip=clip), STORE)
        assert [result["clip_low"].item(), result["clip_high"].item()] == bounds.values.tolist()


def test_a_channel_that_is_missing_everywhere():
    store = field()
    store["patches"].values[:-1, 2] = np.nan
    assert pi.importance(driver, store.chunk(point=9)).sizes["feature"] == 3
    store["patches"].values[-1, 2] = np.nan
    with pytest.raises(pi.PatchimpError, match="'c' is missing in every scored row"):
        pi.importance(driver, store.chunk(point=9))


def test_no_skill_warns_for_a_forgotten_transform_and_for_reordered_channels():
    with pytest.warns(pi.PatchimpWarning, match="no skill.*`transform`"):
        pi.importance(driver, STORE, target=np.exp(STORE["soc"].values))
    with pytest.warns(pi.PatchimpWarning, match="no skill.*order"):
        pi.importance(pi.Model(driver, pi.Inputs(channels=["twi", "slope", "ndvi"])), STORE)


def test_one_wild_back_transformed_prediction_warns():
    table = pd.DataFrame({"SOM": np.geomspace(1, 39, 72)})
    table["v"] = np.log1p(table["SOM"].mask(table.index == 60, 100))
    wild = pi.Model(lambda t: t["v"], transform="log1p")
    with pytest.warns(
        pi.PatchimpWarning, match="One row decides.*100 for point 60.*`clip`.*rmse_transform"
    ):
        pi.permutation_importance(wild, table, target="SOM", metric="rmse")
    clipped = pi.Model(wild.predictor, transform="log1p", clip=(0, 40))
    pi.permutation_importance(clipped, table, target="SOM", metric="rmse")
    pi.importance(wild, table, target="SOM")


def test_training_rows_are_left_out_or_flagged():
    model = pi.Model(driver, train={"zone": "a"})
    held_out = pi.importance(model, STORE)
    assert (held_out["n_points"].item(), held_out["n_in_sample"].item()) == (40, 0)
    assert pi.importance(driver, STORE)["n_in_sample"].item() == -1
    part = pi.importance(model, STORE, rows={"zone": ["a", "b"]})
    assert set(part["zone"].values) == {"b"}
    with pytest.raises(pi.PatchimpError, match="every row of `rows`"):
        pi.importance(model, STORE, rows={"zone": "a"})
    named = pi.Model(driver, train={"zone": "a"}, rows={"zone": ["a", "b"]})
    with pytest.warns(pi.PatchimpWarning, match="20 of its 40 rows are training rows"):
        mixed = pi.importance(named, STORE)
    assert mixed["n_in_sample"].item() == 20


def test_sharing_a_location_with_a_training_row_warns():
    store = STORE.assign_coords(x=STORE["point"] // 2, y=STORE["point"] * 0)
    with pytest.warns(pi.PatchimpWarning, match="1 of the 29 rows .* share a location"):
        pi.importance(pi.Model(driver, train=range(31)), store)


def test_a_method_is_a_frozen_value():
    labels = np.arange(60) % 3
    method = pi.Permutation(within=labels)
    assert method == pi.Permutation(within=labels) != pi.Permutation(within=labels[::-1])
    labels[0] = 9
    assert method != pi.Permutation(within=labels)
    assert len({pi.Context(), pi.Context(), pi.Permutation()}) == 2
    with pytest.raises(AttributeError):
        method.draws = 3


@pytest.mark.parametrize("method", [pi.Permutation(), pi.Shapley(), pi.Effects()], ids=str)
def test_rows_without_any_weight_are_refused_before_the_run(method):
    with pytest.raises(pi.PatchimpError, match="`weights` is 0 in every row"):
        pi.importance(never, STORE, method, weights=np.zeros(60))


def test_class_codes_have_no_mean_and_the_remedy_works():
    table, train = pd.DataFrame({"soil": [0, 0, 1, 5] * 10}), np.arange(40) < 20
    target = table["soil"].to_numpy(float)
    fitted = make_pipeline(OneHotEncoder(), LinearRegression()).fit(table[train], target[train])
    model, method = pi.Model(fitted, train=train), pi.Permutation(fill="mean")
    with pytest.raises(pi.PatchimpError, match=r"(?s)set to its mean.*'category'"):
        pi.importance(model, table, method, target=target)
    result = pi.importance(model, table.astype("category"), method, target=target)
    np.testing.assert_allclose(result["prediction"], 0, atol=1e-5)
