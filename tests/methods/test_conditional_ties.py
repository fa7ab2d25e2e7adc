"""Conditional on ties that are not straight lines, against distributions that are known."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import patchimp as pi
from patchimp._methods.conditional import store_scores
from simulations.conditional_nulls import CURVED, Simulated, called_important, u_shape

# Most models here only hand back a layer, so that its new values can be seen.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*shows no skill")]


def drawn(read, data, feature, **options):
    """Return what ``read`` gives of the made-up rows as (draw, point), and of the real ones."""
    size = len(data) if isinstance(data, pd.DataFrame) else data.sizes["point"]
    options = options or {"features": feature}
    target = np.arange(size, dtype=float)
    result = pi.importance(read, data, pi.Conditional(), target=target, **options)
    new = result["prediction"].sel(feature=feature).values[0]
    return new, result["baseline_prediction"].values[0]


def u_shaped_table(points=2000):
    driver, noise, other = np.random.default_rng(0).normal(size=(3, points))
    return pd.DataFrame({"driver": driver, "proxy": u_shape(driver) + 0.3 * noise, "other": other})


def normal_patches(points, channels, window):
    rng = np.random.default_rng(0)
    levels = np.sqrt(0.7) * rng.normal(size=(points, channels, 1, 1))
    return levels + np.sqrt(0.3) * rng.normal(size=(points, channels, window, window))


def test_a_u_shaped_proxy_adds_nothing():
    def model(table):
        return (u_shape(table["driver"]) + table["proxy"]) / 2

    credited = []
    for seed in range(10):
        driver, apart, error = np.random.default_rng(seed).normal(size=(3, 400))
        table = pd.DataFrame({"driver": driver, "proxy": 0.9 * u_shape(driver) + 0.44 * apart})
        result = pi.importance(model, table, pi.Conditional(), target=u_shape(driver) + error)
        credited.append(pi.summary(result, ci=0.95)["ci_low"] > 0)
    counts = pd.DataFrame(credited).sum()
    assert counts["proxy"] <= 2
    assert counts["driver"] >= 8


@pytest.mark.parametrize("tie", CURVED)
def test_a_proxy_with_a_curved_tie_is_seldom_credited_and_its_driver_mostly_is(tie):
    driver, proxy = called_important(Simulated(tie), pi.Conditional, samples=20)
    assert driver > 0.8
    assert proxy <= 0.2  # it is nearly 1 if the tie is taken for a straight line


@pytest.mark.parametrize(
    ("mean", "spread"),
    [
        (lambda a, b: u_shape(a), lambda a, b: 0.4),
        (lambda a, b: np.cos(2.5 * a), lambda a, b: 0.4),
        (lambda a, b: a * b, lambda a, b: 0.4),
        (lambda a, b: 0 * a, lambda a, b: np.exp(a / 2)),
    ],
    ids=["U-shaped", "cosine", "product", "heteroscedastic"],
)
def test_new_values_follow_the_true_distribution_given_the_others(mean, spread):
    a, b, noise, other = np.random.default_rng(0).normal(size=(4, 3000))
    table = pd.DataFrame({"a": a, "b": b, "other": other, "c": mean(a, b) + spread(a, b) * noise})
    new, _ = drawn(lambda rows: rows["c"], table, "c")
    new_noise = (new - mean(a, b)) / spread(a, b)
    for part in (a < -0.7, abs(a) < 0.7, a > 0.7):
        quartiles = np.quantile(new_noise[:, part], [0.25, 0.5, 0.75])
        np.testing.assert_allclose(quartiles, np.quantile(noise[part], [0.25, 0.5, 0.75]), atol=0.1)
    assert abs(spearmanr(new_noise[0], noise).statistic) < 0.1


def test_two_modes_stay_apart():
    side, noise = np.random.default_rng(0).normal(size=(2, 2000))
    table = pd.DataFrame({"side": side, "height": side**2 + 0.1 * noise})
    new, own = drawn(lambda rows: rows["side"], table, "side")
    far = abs(own) > 1
    assert (abs(new[:, far]) > 0.7).mean() > 0.99
    assert (np.sign(new[:, far]) == np.sign(own[far])).mean() == pytest.approx(0.5, abs=0.06)


def test_a_gap_in_the_driver_widens_only_the_rows_that_have_it():
    driver, noise = np.random.default_rng(0).normal(size=(2, 3000))
    in_gap = np.arange(3000) % 5 == 0
    table = pd.DataFrame({"driver": driver, "proxy": driver + 0.4 * noise})
    table.loc[in_gap, "driver"] = np.nan
    new, own = drawn(lambda rows: rows["proxy"], table, "proxy")
    assert (new - driver)[:, ~in_gap].std() == pytest.approx(0.4, rel=0.1)
    assert new[:, in_gap].std() == pytest.approx(own.std(), rel=0.1)


def test_gaps_stay_as_they_are_under_a_curved_tie():
    table = u_shaped_table()
    table.loc[::4, "proxy"] = np.nan
    new, own = drawn(lambda rows: rows["proxy"].fillna(99), table, "proxy")
    np.testing.assert_array_equal(new == 99, np.tile(own == 99, (5, 1)))
    new_noise = (new - u_shape(table["driver"].to_numpy()))[new != 99]
    assert new_noise.std() == pytest.approx(0.3, rel=0.2)


def test_a_class_that_lies_at_both_ends_of_a_driver_stays_there():
    table = u_shaped_table()
    table["proxy"] = np.where(table["proxy"] > 0, "rim", "floor")
    new, own = drawn(lambda rows: (rows["proxy"] == "rim").astype(float), table, "proxy")
    distance = table["driver"].abs()
    real = np.corrcoef(distance, own)[0, 1]
    assert np.corrcoef(distance, new[0])[0, 1] == pytest.approx(real, abs=0.03)
    assert (new != own).mean() > 0.05


@pytest.mark.parametrize("first", ["quantity", "class"])
def test_a_group_keeps_its_own_tie_while_it_follows_a_curve(first):
    table = u_shaped_table()
    if first == "class":
        table["proxy"] = (table["proxy"] > 0).astype(float)
    table["twin"] = table["proxy"] + 0.05 * np.random.default_rng(1).normal(size=len(table))
    groups = {"pair": ["proxy", "twin"]}
    apart, _ = drawn(lambda rows: rows["twin"] - rows["proxy"], table, "pair", groups=groups)
    assert apart.std() < 0.08  # 0.05 in the data, and over 0.3 if they moved apart
    new, own = drawn(lambda rows: rows["twin"], table, "pair", groups=groups)
    signal = u_shape(table["driver"])
    real = np.corrcoef(signal, own)[0, 1]
    assert np.corrcoef(signal, new[0])[0, 1] == pytest.approx(real, abs=0.03)
    assert (new - own).std() > 0.2


@pytest.mark.parametrize("most_cells", [1 << 22, 8000], ids=["all cells", "a sample of them"])
def test_a_coarse_layer_follows_a_rough_one_and_stays_flat(monkeypatch, most_cells):
    monkeypatch.setattr(store_scores, "_MOST_CELLS", most_cells)
    patches = normal_patches(1000, 2, 5)
    signal = u_shape(patches[:, 0].mean(axis=(1, 2)))
    patches[:, 1] = (signal + 0.3 * patches[:, 1, 0, 0])[:, None, None]
    store = pi.from_arrays(patches, channels=["relief", "climate"])
    new, _ = drawn(lambda cells: cells[:, 1, 2, 2], store, "climate")
    assert (new - signal).std() == pytest.approx(0.3, rel=0.2)
    texture, _ = drawn(lambda cells: cells[:, 1].std(axis=(1, 2)), store, "climate")
    assert texture.mean() < 0.002


def test_a_column_follows_the_centre_of_a_patch():
    patches = normal_patches(1000, 2, 3)
    signal = u_shape(patches[:, 0, 1, 1])
    depth = signal + 0.3 * np.random.default_rng(1).normal(size=1000)
    store = pi.from_arrays(patches, points=pd.DataFrame({"depth": depth}))
    model = pi.Model(lambda cells, depth: depth[:, 0], pi.Inputs([3, "depth"]))
    new, _ = drawn(model, store, "depth")
    assert (new - signal).std() == pytest.approx(0.3, rel=0.2)


def test_rows_that_repeat_a_location_are_not_taken_for_evidence_of_a_curve():
    layers = np.random.default_rng(0).normal(size=(100, 8))
    site = np.repeat(np.arange(100), 10)
    table = pd.DataFrame(layers[site], columns=list("abcdefgh"))
    store = pi.from_table(table, x=site, y=0 * site)
    result = pi.importance(lambda rows: rows["a"], store, pi.Conditional(), target=layers[site, 0])
    assert result["explained"].max() < 0.2  # chance explains 7 of 100


def test_a_layer_that_is_a_curve_of_another_is_named_as_a_near_copy():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"aspect": rng.uniform(0, 2 * np.pi, 500), "slope": rng.normal(size=500)})
    table["northness"] = np.cos(table["aspect"])
    with pytest.warns(pi.PatchimpWarning, match=r"near-copies.*: 'aspect', 'northness'\."):
        result = pi.importance(
            lambda rows: rows["northness"], table, pi.Conditional(), target=table["slope"].values
        )
    explained = pi.summary(result)["explained"]
    assert explained["northness"] > 0.96
    assert explained["slope"] < 0.03


def test_curved_ties_do_not_depend_on_the_order_or_the_chunks_of_the_store():
    store = Simulated("product", classes=True).draw(np.random.default_rng(0)).store
    expected, _ = drawn(lambda cells: cells.sum(axis=(2, 3)) @ np.arange(13), store, "proxy")
    backwards = store.isel(point=slice(None, None, -1)).chunk(point=70)
    new, _ = drawn(lambda cells: cells.sum(axis=(2, 3)) @ np.arange(13), backwards, "proxy")
    np.testing.assert_allclose(new[:, ::-1], expected)


@pytest.mark.parametrize("follows_site", [False, True], ids=["mixed", "one class at each site"])
def test_memory_does_not_grow_with_the_rows_at_one_site(follows_site):
    """With a class to each site, all the nearest candidates are at the row's own location."""
    rng = np.random.default_rng(0)
    site = np.arange(10_000) % 5
    table = pd.DataFrame(rng.normal(size=(10_000, 3)), columns=list("abt"))
    table["kind"] = pd.Categorical(site % 2 if follows_site else rng.integers(0, 5, 10_000))
    if follows_site:
        table["b"] += 10 * site
    store = pi.from_table(table, target="t", x=site, y=0 * site)
    tracemalloc.start()
    pi.importance(lambda rows: rows["a"], store, pi.Conditional(draws=2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
