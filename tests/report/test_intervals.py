import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestRegressor

import patchimp as pi
from patchimp._core.compact_groups import compact_groups
from patchimp._metrics.metric import built_in_metrics
from patchimp._report import contents
from simulations import coverage
from tests.report import naive
from tests.report.conftest import FEATURES, binary, linear, make_table, three_classes


def margin(result, feature="slope", ci=0.95, **options):
    row = pi.summary(result, ci=ci, **options).loc[feature]
    assert row["importance"] - row["ci_low"] == pytest.approx(row["ci_high"] - row["importance"])
    return row["ci_high"] - row["importance"]


def naive_margin(result, metric, to_units):
    """Return the margin of `slope` in seeds or folds, scoring afresh after every deletion."""
    site_of = result["site"].to_series()
    pairs = result["donor"].to_series().reset_index().query("donor >= 0")
    own_site, donor_site = (site_of[pairs[role]].to_numpy() for role in ("point", "donor"))
    model, draw, point = (pairs[name].to_xarray() for name in ("model", "draw", "point"))
    observed, weights = (result[name].sel(point=point).values for name in ("observed", "weight"))
    before = result["baseline_prediction"].sel(model=model, point=point)
    after = result["prediction"].sel(feature="slope", model=model, draw=draw, point=point)
    predicted = to_units(np.stack([before, after]))
    by_pair = pairs.groupby(["draw", "point"])
    seed, pair_number = by_pair.cumcount().to_numpy(), by_pair.ngroup().to_numpy()

    def importance(is_deleted):
        lost = []
        for number in np.unique(seed):  # seeds are scored apart, and folds together
            kept = (seed == number) & ~is_deleted
            skills = metric.kernel(observed[kept], predicted[:, kept], weights[kept])
            lost.append(metric.lost(*skills))
        return np.mean(lost)

    sites = site_of.unique()
    without_site = [importance((own_site == site) | (donor_site == site)) for site in sites]
    joining_pairs = np.unique(pair_number[own_site != donor_site])
    without_pair = [importance(pair_number == number) for number in joining_pairs]
    return naive.standard_error(without_site, len(without_pair) * np.var(without_pair)).margin()


@pytest.mark.parametrize(
    ("target", "models", "to_units"),
    [
        ("carbon", [linear(s, transform="log", clip=(0, 6)) for s in (0.8, 1)], "exp"),
        ("carbon", [linear(transform="log", clip=(0, 6), rows={"fold": f}) for f in (0, 1)], "exp"),
        ("present", [binary(0.8), binary(1.1)], None),
        ("soil", [three_classes()], None),
    ],
    ids=["seeds", "folds", "binary", "multiclass"],
)
def test_intervals_match_a_naive_jackknife(store, target, models, to_units):
    result = pi.permutation_importance(models, store, target=target, draws=2, weights="area")
    convert = (lambda raw: np.exp(raw).clip(0, 6)) if to_units else (lambda raw: raw)
    for metric in built_in_metrics(result.attrs["target_kind"])[:4]:
        with np.errstate(all="raise"), pytest.MonkeyPatch.context() as patch:
            patch.setattr("patchimp._report.clusters._ENOUGH_CLUSTERS", 5)
            reported = margin(result, metric=metric.name, clusters="site")
        assert reported == pytest.approx(naive_margin(result, metric, convert), rel=2e-3)


def test_a_mean_fill_and_a_mean_loss_give_the_paired_t_interval():
    size = 50
    table = make_table(size).assign(slope=np.linspace(-1, 1, size), ph=lambda t: t.clay + t.slope)
    result = pi.permutation_importance(linear(), table, target="ph", fill="mean", metric="mae")
    low, high = stats.ttest_1samp(0.5 * table["slope"].abs(), 0).confidence_interval(0.9)
    assert margin(result, ci=0.9) == pytest.approx((high - low) / 2, rel=1e-5)


def test_a_table_says_what_its_intervals_are_about(result):
    assert pi.summary(result, ci=0.95).attrs["interval"] == "the sampled area"


@pytest.mark.parametrize("method", [pi.Permutation(), pi.Shapley(), pi.Effects(bins=5)])
def test_a_q_value_is_the_largest_among_the_clusterings_tried(store, method):
    result = pi.importance(linear(0.8, transform="log"), store, method, target="carbon").sel(
        feature=["clay"]
    )
    groups = compact_groups(np.column_stack([result["x"], result["y"]]), 20)
    with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
        default, *tried = (
            pi.summary(result, ci=0.95, clusters=clusters)["q_value"].item()
            for clusters in ("auto", "locations", groups)
        )
    assert 0 < min(tried) < default == pytest.approx(max(tried), rel=1e-6, abs=0)


def margin_over_points_and_fits(of_points, of_fits):
    """Return the margin of a mean, from its terms by point and by fit."""
    variances = np.array([stats.sem(of_points), stats.sem(of_fits)]) ** 2
    freedoms = [naive.standard_error(of_points).freedom, len(of_fits) - 1]
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    return stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum())


def test_the_interval_of_a_refit_includes_the_variance_between_fits():
    table = make_table(300).dropna()
    train = np.arange(len(table)) < 60
    forest = RandomForestRegressor(3).fit(table[FEATURES][train], table["ph"][train])
    model = pi.Model(forest, train=train)
    result = pi.importance(model, table, pi.Refit(draws=3, metric="mae"), target="ph")
    part = result.sel(model=result["model"][0], feature="noise", metric="mae")
    after, before = (
        abs(part[name] - part["observed"]) for name in ("prediction", "draw_baseline_prediction")
    )
    of_points, of_fits = ((after - before).mean(axis).values for axis in ("draw", "point"))
    expected = margin_over_points_and_fits(of_points, of_fits)
    assert margin(result, "noise") == pytest.approx(expected, rel=1e-4)


def test_the_difference_in_skill_from_a_refit_includes_the_variance_between_fits():
    table = make_table(300).dropna()
    train = np.arange(len(table)) < 60
    forest = RandomForestRegressor(3, random_state=0).fit(
        table[FEATURES][train], table["ph"][train]
    )
    fixed = pi.importance(linear(rows=~train), table, target="ph")
    refit = pi.importance(pi.Model(forest, train=train), table, pi.Refit(draws=3), target="ph")
    misses = [
        abs(predicted.isel(model=0) - fixed["observed"])
        for predicted in (refit["draw_baseline_prediction"], fixed["baseline_prediction"])
    ]
    of_points, of_fits = ((misses[0] - misses[1]).mean(axis).values for axis in ("draw", "point"))
    row = pi.compare({"fixed": fixed, "refit": refit}, metric="mae", ci=0.95).iloc[0]
    assert row["baseline_difference_refit"] == pytest.approx(of_points.mean(), rel=1e-4)
    half = row["baseline_ci_high_refit"] - row["baseline_difference_refit"]
    assert half == pytest.approx(margin_over_points_and_fits(of_points, of_fits), rel=1e-4)


def test_an_unused_feature_has_an_interval_of_exactly_zero(result):
    assert list(pi.summary(result, ci=0.95).loc["noise", ["ci_low", "ci_high"]]) == [0, 0]


def test_copies_of_a_model_do_not_narrow_the_interval(store):
    one, three = (pi.importance([linear()] * copies, store) for copies in (1, 3))
    assert margin(three) == pytest.approx(margin(one))


def test_rows_at_one_location_are_one_cluster_by_default():
    table = pd.concat([make_table(40)] * 4).assign(place=np.tile(np.arange(40), 4))
    result = pi.importance(linear(), pi.from_table(table, target="ph", x="east", y="north"))
    assert margin(result) == pytest.approx(margin(result, clusters="place"))
    assert margin(result) > 1.5 * margin(result, clusters=np.arange(160))


def test_every_form_of_clusters_agrees(store):
    blocks = (store["x"] // 130) * 100 + store["y"] // 130
    result = pi.importance(linear(), store.assign(block=blocks), rows={"fold": [1, 2]})
    scored = blocks.sel(point=result["point"].values)
    forms = ["block", blocks, blocks[::-1], list(blocks.values), scored, scored.values.astype(str)]
    assert [margin(result, clusters=form) for form in forms] == pytest.approx(
        [margin(result, clusters=130)] * len(forms)
    )


@pytest.mark.parametrize("metric", ["rmse", "ccc_transform"])
def test_a_custom_transform_gives_the_interval_of_the_named_one(store, metric):
    named, custom = (
        pi.importance(linear(transform=transform, clip=(0, 6)), store, target="carbon")
        for transform in ("log", (np.log, np.exp))
    )
    assert margin(custom, metric=metric) == pytest.approx(margin(named, metric=metric), rel=1e-3)


def test_a_transform_that_mixes_outputs_is_not_undone_wrongly():
    table = make_table().assign(rest=lambda t: t["clay"] + t["slope"] + t["noise"] / 9).dropna()
    store = pi.from_table(table, target=["ph", "rest"], x="east", y="north")
    swap = (np.fliplr, np.fliplr)
    model = linear(link=lambda signal: np.column_stack([np.tanh(signal), signal]), transform=swap)
    result = pi.importance(model, store)
    assert margin(result, target="ph", metric="rmse_transform") > 0
    for call in (
        lambda: margin(result, target="ph", metric="rmse"),
        lambda: pi.plot_map(result, "clay", target="ph"),
    ):
        with pytest.raises(pi.PatchimpError, match="mixes several outputs"):
            call()


def test_a_large_cube_is_read_a_few_features_at_a_time(result, monkeypatch):
    expected, cube, reads = pi.summary(result, ci=0.95), result["prediction"], []
    monkeypatch.setattr(contents, "PROCESS_BYTES", cube.nbytes // 3)
    shapes = [block.base.size for block in contents.by_feature(result.chunk(feature=1))]
    assert shapes == [cube.size // 3] * 3

    def counted(block):
        reads.append(block.size)
        return block

    lazy = cube.chunk(feature=1).data
    watched = result.assign(prediction=cube.copy(data=lazy.map_blocks(counted, meta=lazy._meta)))
    pd.testing.assert_frame_equal(pi.summary(watched, ci=0.95), expected)
    assert sum(reads) == cube.size


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        (np.arange(120) % 8, "only 8 clusters"),
        (np.arange(120).clip(max=50), "as good as 3 of equal size"),
        (np.where(np.arange(120) < 9, np.nan, np.arange(120)), "7 points have no cluster"),
    ],
)
def test_doubtful_clusters_warn(result, clusters, message):
    with pytest.warns(pi.PatchimpWarning, match=message):
        assert margin(result, clusters=clusters) > 0


def test_a_rare_class_warns_and_one_confined_to_a_cluster_is_refused():
    table = make_table().assign(rare=lambda t: t["carbon"].rank() > 112)
    result = pi.importance(binary(), table, target="rare")
    with pytest.warns(pi.PatchimpWarning, match="presences lie in only 8 clusters"):
        margin(result)
    with pytest.raises(pi.PatchimpError, match="only one value or class"):
        margin(result, clusters=np.where(table["rare"], -1, table.index))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ci": 95}, "between 0 and 1"),
        ({"ci": True}, "between 0 and 1"),
        ({"ci": 0.95, "clusters": None}, "Leave it out"),
        ({"clusters": "site"}, "Add ci=0.95"),
        ({"ci": 0.95, "clusters": -5}, "positive block size"),
        ({"ci": 0.95, "clusters": "Site"}, "Did you mean 'site'"),
        ({"ci": 0.95, "clusters": [1, 2]}, "has 2 labels"),
        ({"ci": 0.95, "clusters": 5000}, "one block holds every point"),
    ],
)
def test_bad_arguments(result, options, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.summary(result, **options)


def test_no_interval_where_none_is_valid(store, result, in_sample):
    own_metric = pi.permutation_importance(linear(), store, metric=lambda y, p: abs(y - p).max())
    one_fold = pi.importance(linear(rows={"fold": 0}), store)
    for doubtful, clusters, message in [
        (own_metric, "auto", "your own metric"),
        (in_sample, "auto", "in-sample"),
        (one_fold, "fold", "too few points are left"),
        (result.isel(point=slice(50)), "auto", "points were dropped"),
        (result.drop_vars("prediction"), "auto", "lacks 'prediction'"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            margin(doubtful, clusters=clusters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metrics"),
    [
        ("independent, linear; continuous", ["rmse"]),
        ("35 clusters, non-linear; continuous", ["ccc"]),
        ("35 clusters, linear; binary", ["auc"]),
    ],
)
def test_intervals_cover_the_population_importance(name, metrics):
    case = coverage.all_cases()[name]
    shares = coverage.coverage(case, 150, metrics, size=200_000)
    assert 0.90 <= shares.mean(axis=None) <= 0.98
