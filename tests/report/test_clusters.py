"""The default clusters, and the intervals of groups, pools and differences."""

import warnings

import numpy as np
import pandas as pd
import pyproj
import pytest

import patchimp as pi
from patchimp._core.compact_groups import compact_groups
from simulations import coverage
from tests.report import naive
from tests.report.conftest import binary, linear, make_table
from tests.report.test_intervals import margin


def located(table, **options):
    return pi.from_table(table, target="ph", x="east", y="north", **options)


@pytest.fixture(scope="module")
def farms():
    rng = np.random.default_rng(1)
    farm = np.repeat(np.arange(35), 12)
    east, north = rng.uniform(0, 1e4, (2, 35))[:, farm] + rng.normal(0, 30, (2, 420))
    clay, slope, noise, error = rng.normal(size=(4, 35))[:, farm] + 0.5 * rng.normal(size=(4, 420))
    columns = {"east": east, "north": north, "clay": clay, "slope": slope, "noise": noise}
    return pd.DataFrame(columns).assign(farm=farm, ph=clay + 0.5 * slope + error)


@pytest.mark.filterwarnings("ignore:The points lie in only")
def test_the_default_is_the_widest_of_locations_and_spatial_clusters(farms):
    result = pi.importance(linear(), located(farms))
    xy = farms[["east", "north"]].to_numpy()
    of_locations, of_20, of_10 = (
        margin(result, "clay", clusters=clusters)
        for clusters in ("locations", *(compact_groups(xy, count) for count in (20, 10)))
    )
    assert of_20 > 1.5 * of_locations
    assert margin(result, "clay") == pytest.approx(max(of_20, of_10))
    assert margin(result, "clay") > 0.75 * margin(result, "clay", clusters="farm")


def test_the_table_says_which_clusters_were_used(farms, result):
    of_farms = pi.importance(linear(), located(farms, crs="EPSG:32632"))
    blocks = len(set(zip(farms["east"] // 500, farms["north"] // 500, strict=True)))
    for measured, clusters, words in [
        (of_farms, "auto", "the widest of locations, 20 and 10 spatial clusters"),
        (result, "auto", "the widest of locations and 20 spatial clusters"),
        (of_farms, "locations", "locations"),
        (of_farms, "farm", "35 clusters by farm"),
        (of_farms, "500 m", f"{blocks} blocks of 500 m"),
        (pi.importance(linear(), farms, target="ph"), "auto", "single points"),
    ]:
        assert pi.summary(measured, ci=0.95, clusters=clusters).attrs["clusters"] == words


def test_spatial_clusters_are_cut_on_the_ground(farms):
    plane = pyproj.Proj(proj="aeqd", lon_0=20, lat_0=70, R=6_371_008.8)
    centred = farms[["east", "north"]] - farms[["east", "north"]].mean()
    east, north = plane(*centred.to_numpy().T, inverse=True)
    in_degrees = located(farms.assign(east=east, north=north), crs="EPSG:4326")
    found, expected = (margin(pi.importance(linear(), s)) for s in (in_degrees, located(farms)))
    assert found == pytest.approx(expected)


def test_compact_groups_find_separate_patches_of_equal_count():
    corners = np.stack(np.meshgrid(range(4), range(2)), axis=-1).reshape(-1, 2).repeat(9, axis=0)
    xy = corners + np.random.default_rng(0).uniform(0, 0.2, corners.shape)
    groups = compact_groups(xy, 8).reshape(8, 9)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == 8


@pytest.mark.filterwarnings("ignore:The points lie in only")
def test_clusters_that_would_swallow_a_model_s_points_are_doubled_and_too_many_are_skipped():
    table = make_table(400).dropna()
    xy = table[["east", "north"]].to_numpy()
    inside = compact_groups(xy, 20) == 7
    folds = pi.importance([linear(rows=inside), linear()], located(table))
    assert "40" in pi.summary(folds, ci=0.95).attrs["clusters"]
    assert "20" not in pi.summary(folds, ci=0.95).attrs["clusters"]
    few = pi.importance(linear(), located(table[:30]))
    assert pi.summary(few, ci=0.95).attrs["clusters"].endswith("locations and 10 spatial clusters")


def naive_margin(results, factors, points, pooled=False):
    """Return the margin of a weighted sum of some results' rises in RMSE, by a plain loop."""
    site_of = results[0]["site"].to_series()
    is_counted = points & results[0]["observed"].notnull().values

    def squared_errors(predicted):
        of_model = predicted.mean("model") if pooled else predicted.isel(model=0)
        return np.square(of_model - results[0]["observed"]).values[..., is_counted]

    def rise(after, before, is_deleted):
        return np.sqrt(after[~is_deleted].mean()) - np.sqrt(before[~is_deleted].mean())

    without_site, counted_twice = 0, 0
    for factor, result in zip(factors, results, strict=True):
        after = squared_errors(result["prediction"].sel(feature="slope"))  # (draw, row)
        before = np.broadcast_to(squared_errors(result["baseline_prediction"]), after.shape)
        donors = result["donor"].where(result["donor"] >= 0, result["point"]).values
        recipients = np.broadcast_to(site_of.index, donors[0].shape)
        roles = np.array([recipients, *donors])[..., is_counted]  # (role, draw, row)
        sites = site_of[roles.ravel()].to_numpy().reshape(roles.shape)
        rises = [rise(after, before, (sites == site).any(axis=0)) for site in site_of.unique()]
        without_site += factor * np.array(rises)

        pairs = np.arange(after.size).reshape(after.shape)
        without_pair = [rise(after, before, pairs == pair) for pair in pairs.flat]
        further_sites = [len(set(of_pair)) - 1 for of_pair in sites.reshape(len(sites), -1).T]
        repeated = np.repeat(without_pair, further_sites)
        counted_twice += len(repeated) * repeated.var()
    return naive.standard_error(without_site, counted_twice).margin()


@pytest.mark.filterwarnings("ignore:The points lie in only")
def test_the_intervals_of_groups_match_a_naive_jackknife(store):
    result = pi.permutation_importance(linear(), store, draws=2)
    west = (result["x"] < 600).values
    table = pi.summary(result, by=west, ci=0.95, clusters="site")
    found = (table["ci_high"] - table["importance"]).xs("slope", level="feature")
    assert list(found) == pytest.approx(
        [naive_margin([result], [1], m) for m in (~west, west)], 0.01
    )


def test_a_pool_s_interval_matches_a_naive_jackknife_over_all_its_donors(store):
    models = [linear(0.8 + fold / 2, rows={"fold": [fold, 2]}) for fold in range(2)]
    result = pi.permutation_importance(models, store, draws=2)
    expected = naive_margin([result], [1], True, pooled=True)
    assert margin(result, clusters="site", combine="pooled") == pytest.approx(expected, rel=2e-3)


def test_the_interval_of_a_difference_matches_a_naive_jackknife(store):
    a, b = (
        pi.permutation_importance(linear(s), store, draws=2, seed=n) for n, s in enumerate((1, 0.4))
    )
    row = pi.compare({"a": a, "b": b.sortby("x")}, ci=0.95, clusters="site").loc["slope"]
    assert row["difference_b"] == pytest.approx(row["b"] - row["a"])
    expected = row["difference_b"] + np.array([-1, 1]) * naive_margin([a, b], [1, -1], True)
    assert [row["ci_low_b"], row["ci_high_b"]] == pytest.approx(expected, rel=2e-3)


def test_the_difference_in_skill_is_given_for_each_group_and_only_for_a_skill(store):
    models = {"right": linear(), "wrong": linear(0.4)}
    results = {name: pi.importance(model, store) for name, model in models.items()}
    west = store["x"] < 500
    with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
        table = pi.compare(results, by=west, ci=0.95)
    right, wrong = (pi.summary(result, by=west)["baseline"] for result in results.values())
    np.testing.assert_allclose(table["baseline_difference_wrong"], (wrong - right)[table.index])
    assert (table["baseline_ci_low_wrong"] > 0).all()

    effects = {name: pi.importance(model, store, pi.Effects()) for name, model in models.items()}
    assert pi.compare(effects, ci=0.95).filter(like="baseline").columns.empty


def test_a_result_does_not_differ_from_itself(result):
    table = pi.compare({"a": result, "b": result.sel(feature=["slope", "noise"])}, ci=0.95)
    np.testing.assert_allclose(table[["ci_low_b", "ci_high_b"]][1:], 0, atol=1e-12)
    assert table.loc["clay", ["difference_b", "ci_low_b"]].isna().all()


def test_a_difference_needs_one_metric_and_the_same_points(store, result):
    of_classes = pi.importance(binary(), store, target="present")
    table = pi.compare({"ph": result, "present": of_classes})
    assert table.attrs["metric"] == {"ph": "rmse", "present": "auc"}
    assert table["present"].to_dict() == pi.summary(of_classes)["importance"].to_dict()
    for other, message in [
        (of_classes, "share no metric"),
        (pi.importance(linear(), store, rows={"fold": 0}), "same points"),
        (pi.importance(linear(), located(make_table(seed=1))), "same points"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            pi.compare({"a": result, "b": other}, ci=0.95)


def test_a_part_has_its_group_s_interval_where_its_donors_clusters_are_known(result):
    plain = pi.importance(linear(), make_table(), target="ph")
    west, columns = result["x"] < 500, ["ci_low", "ci_high"]
    for whole, part in [(result, result.where(west)), (plain, plain.isel(point=west.values))]:
        expected = pi.summary(whole, by=west, ci=0.95).xs(True, level="group")
        pd.testing.assert_frame_equal(pi.summary(part, ci=0.95)[columns], expected[columns])
    with pytest.raises(pi.PatchimpError, match="masked the clusters"):
        pi.summary(result.where(west), ci=0.95, clusters="site")


def test_a_group_too_small_for_an_interval_has_none(result):
    with pytest.warns(pi.PatchimpWarning, match="No interval is possible in the groups 1"):
        table = pi.summary(result, by=(result["point"] == 5).astype(int), ci=0.95)
    assert list(table["ci_low"].notna()) == [True] * 3 + [False] * 3


@pytest.mark.slow
def test_default_intervals_cover_on_smooth_fields():
    case, _ = coverage.mapped_cases()["range 0.1, 2 seeds"]
    by_report = coverage.mapped_coverage(case, ["pooled", "by quarter"], 60, size=100_000)
    for covered in by_report.values():
        assert 0.88 <= covered.of_other_areas.mean() <= 0.99
        assert covered.of_sampled_area.mean() >= 0.92
