"""Parts, groups, pooling and families, against scikit-learn's metrics on the saved predictions."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn import metrics

import patchimp as pi
from patchimp._cli import main
from tests.report.conftest import FEATURES, binary, linear, make_table, three_classes

pytestmark = pytest.mark.slow

LOSSES = {
    "rmse": metrics.root_mean_squared_error,
    "rmse_transform": lambda y, p, **w: metrics.root_mean_squared_error(np.log(y), p, **w),
    "r2": lambda y, p, **w: -metrics.r2_score(y, p, **w),
    "auc": lambda y, p, **w: -metrics.roc_auc_score(y, p, **w),
    "log_loss": lambda y, p, **w: metrics.log_loss(y, p, labels=[0, 1, 2], **w),
}
LOGGED = {"transform": "log", "clip": (0, 6)}
CUSTOM = {"transform": (np.log, np.exp), "clip": (0, 6)}
RUNS = {
    "seeds": ("carbon", "rmse", [linear(s, **LOGGED) for s in (0.7, 1.2)]),
    "own scale": ("carbon", "rmse_transform", [linear(s, **CUSTOM) for s in (0.7, 1.2)]),
    "custom": ("carbon", "rmse", [linear(s, **CUSTOM) for s in (0.7, 1.2)]),
    "folds": ("ph", "r2", [linear(0.8 + f / 5, rows={"fold": f}) for f in range(3)]),
    "overlap": ("present", "auc", [binary(f + 0.5, rows={"fold": [f, 2]}) for f in range(2)]),
    "classes": ("soil", "log_loss", [three_classes(rows={"fold": [f, 2]}) for f in range(2)]),
}


def by_hand(result, metric, points, combine):
    """Each feature's importance at some points."""
    result = result.isel(point=np.asarray(points) & result["observed"].notnull().values)
    before, after = result["baseline_prediction"], result["prediction"]
    if metric == "rmse" and result["transform"][0] != "none":
        before, after = (np.exp(own.astype(float)).clip(0, 6) for own in (before, after))
    times_scored = before.notnull().sum("model").values.reshape(before.sizes["point"], -1)[:, 0]
    weights = result["weight"].values / times_scored.clip(1)  # each point counts once
    if combine == "pooled":
        weights = result["weight"].values
    if combine == "pooled" or times_scored.max() == 1:
        before, after = (own.mean("model").expand_dims("model") for own in (before, after))

    def scored(predicted):
        return ~np.isnan(predicted.reshape(len(predicted), -1)[:, 0])

    def loss(predicted):
        rows = scored(predicted)
        observed = result["observed"].values[rows]
        return LOSSES[metric](observed, predicted[rows], sample_weight=weights[rows])

    lost = [
        [np.mean([loss(draw) - loss(base) for draw in draws]) for draws in features]
        for base, features in zip(before.values, after.values, strict=True)
    ]
    shares = [weights[scored(base)].sum() for base in before.values]
    return pytest.approx(np.average(lost, axis=0, weights=shares), rel=1e-4, abs=1e-6)


def importances(table):
    return table["importance"][FEATURES].to_numpy()


@pytest.mark.parametrize("combine", ["mean", "pooled"])
@pytest.mark.parametrize("run", RUNS)
def test_groups_parts_and_pools_match_a_calculation_by_hand(store, run, combine):
    target, metric, models = RUNS[run]
    result = pi.permutation_importance(models, store, target=target, draws=2, weights="area")
    west, options = result["x"] < 450, {"metric": metric, "combine": combine}
    assert importances(pi.summary(result, **options)) == by_hand(result, metric, True, combine)
    table = pi.summary(result, by=west, **options)
    assert table.index.names == ["group", "feature"]
    for label, part in result.groupby(west):
        found = table.xs(label, level="group")
        assert importances(found) == by_hand(result, metric, west == label, combine)
        assert set(found["n_points"]) == {part["observed"].count().item()}
        pd.testing.assert_frame_equal(pi.summary(part, **options), found.drop(columns="n_points"))


@pytest.mark.parametrize("chunks", [None, {"feature": 1}])
@pytest.mark.parametrize("drop", [False, True])
def test_where_gives_the_part_s_numbers_and_caption(two_targets, drop, chunks):
    west = two_targets["x"] < 450
    part = (two_targets.chunk(chunks) if chunks else two_targets).where(west, drop=drop)
    expected = two_targets.isel(point=west.values)
    pd.testing.assert_frame_equal(pi.summary(part), pi.summary(expected))
    assert importances(pi.summary(part, target="ph")) == by_hand(
        two_targets.sel(target="ph"), "rmse", west, "mean"
    )
    for ax in (pi.plot(part, target="carbon"), pi.plot_map(part, "clay", target="carbon")):
        words = " ".join(own.get_text() for own in ax.findobj(lambda a: hasattr(a, "get_text")))
        assert f" {west.sum().item()} points" in " ".join(words.split())


def test_the_west_relies_on_clay_and_the_east_on_slope():
    table = make_table(300).assign(ph=lambda t: t["clay"].where(t["east"] < 500, t["slope"]))
    inputs = pi.Inputs([*FEATURES, "east"], layout="table")
    model = pi.Model(lambda t: np.where(t["east"] < 500, t["clay"], t["slope"]), inputs)
    result = pi.importance(model, table, target="ph")
    west = pi.summary(result.isel(point=(result["east"] < 500).values))["importance"]
    assert west["clay"] == pytest.approx(2**0.5, rel=0.15)
    assert west["slope"] == 0


def test_repeated_points_and_new_weights_are_scored_again(result):
    repeated = result.isel(point=np.arange(result.sizes["point"]) // 2)
    for changed in (repeated, result.assign(weight=result["area"] ** 9)):
        assert importances(pi.summary(changed)) == by_hand(changed, "rmse", True, "mean")


def test_a_saved_result_is_read_once_for_all_groups(store, tmp_path):
    saved, reads = pi.importance(linear(), store, out=tmp_path / "r.zarr"), []
    lazy = saved["prediction"].data
    watched = lazy.map_blocks(lambda block: reads.append(block.size) or block, meta=lazy._meta)
    table = pi.summary(saved.assign(prediction=saved["prediction"].copy(data=watched)), by="fold")
    assert sum(reads) == lazy.size
    pd.testing.assert_frame_equal(table, pi.summary(pi.importance(linear(), store), by="fold"))


def test_every_form_of_by_agrees(store, result):
    edges = [0, 300, 600]
    forms = [pd.cut(own, edges) for own in (make_table()["east"], store["x"], result["x"])]
    table, *others = (pi.summary(result, by=form) for form in forms)
    assert list(table.index.unique("group")) == list(pd.IntervalIndex.from_breaks(edges))
    middle = (result["x"] > 300) & (result["x"] <= 600)
    assert importances(table.loc[pd.Interval(300, 600)]) == by_hand(result, "rmse", middle, "mean")
    for other in others:
        pd.testing.assert_frame_equal(other, table)
    by_fold = pi.summary(result, by="fold")
    for form in (store["fold"][::-1], list(store["fold"].values), result["fold"].values):
        pd.testing.assert_frame_equal(pi.summary(result, by=form), by_fold)


def test_a_group_holds_only_the_folds_that_scored_it(store):
    folds = pi.importance({f"f{f}": linear(rows={"fold": f}) for f in range(3)}, store)
    found = pi.summary(folds, by="fold").loc[1].drop(columns="n_points")
    pd.testing.assert_frame_equal(found, pi.summary(folds.sel(model="f1")))


def test_a_group_of_one_class_has_no_auc(store):
    result = pi.importance(binary(), store, target="present")
    with pytest.warns(pi.PatchimpWarning, match="undefined, in the groups 'bog', 'sand'"):
        table = pi.summary(result, by="soil")
    assert table.loc["bog", ["ranking", "importance"]].isna().all(axis=None)
    assert table.loc[("loam", "clay"), "ranking"] == 1
    assert pi.summary(result, by="present", metric="brier", ci=0.9)["ci_low"].notna().all()


def test_families_are_kept_apart(store):
    families = {"steep": [linear(1.2), linear(1.4)], "flat": [linear(0.1), linear(0.2)]}
    result = pi.importance(families, store)
    options = {"combine": "pooled", "ci": 0.9}
    table = pi.summary(result, **options)
    assert table.index.names == ["family", "feature"]
    for name, models in families.items():
        alone = pi.summary(pi.importance(models, store), **options)
        pd.testing.assert_frame_equal(table.loc[name], alone)
    assert pi.summary(result, by="fold").index.names == ["family", "group", "feature"]
    assert list(pi.summary(result.sel(model="flat_0")).index.unique("family")) == ["flat"]
    assert list(pi.compare(result)["ranking_flat"]) == [2, 1, 3]
    assert pi.compare({"a": result, "b": result}).index.names == ["family", "feature"]
    assert "a: flat" in pi.compare({"a": result, "b": pi.importance(linear(), store)})


def test_equal_importances_share_a_rank():
    table = make_table()[[*FEATURES, "area", "ph"]]
    ranked = pi.summary(pi.importance(lambda t: t["clay"], table, target="ph"))
    assert list(ranked["ranking"]) == [1, 2, 2, 2]


@pytest.mark.filterwarnings("ignore::patchimp.PatchimpWarning")
def test_a_run_of_zeros_says_why(store):
    for model, options, cause in [
        (linear(0), {"features": ["noise", "clay"]}, "no prediction changed"),
        (linear(clip=(50, 60)), {"metric": "rmse"}, "not in a way that 'rmse' can see"),
    ]:
        result = pi.permutation_importance(model, store, **options)
        with pytest.warns(pi.PatchimpWarning, match=cause):
            assert set(pi.summary(result)["ranking"]) == {1}


def test_your_own_metric_is_never_passed_off_as_a_part_s(store):
    own = pi.permutation_importance([linear()] * 2, store, metric=lambda y, p: abs(y - p).max())
    assert pi.summary(own).attrs["metric"] == "custom"
    part = own.isel(point=slice(50))
    for result, options in [(part, {}), (own, {"by": "fold"}), (own, {"combine": "pooled"})]:
        with pytest.raises(pi.PatchimpError, match="your own metric 'custom'"):
            pi.summary(result, **options)
    assert importances(pi.summary(part, metric="rmse")) == by_hand(part, "rmse", True, "mean")


def test_models_on_different_scales_are_pooled_only_in_the_target_s_units(store):
    models = [linear(**LOGGED), linear(link=lambda signal: np.exp(signal).clip(0, 6))]
    result = pi.importance(models, store, target="carbon")
    assert importances(pi.summary(result, combine="pooled")) == pytest.approx(
        importances(pi.summary(result)), rel=1e-5
    )
    with pytest.raises(pi.PatchimpError, match="different scales"):
        pi.summary(result, combine="pooled", metric="rmse_transform")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: pi.summary(r, by="area"), "Put numbers in bins"),
        (lambda r: pi.summary(r, by="Fold"), "Did you mean 'fold'"),
        (lambda r: pi.summary(r, by=3), "one label for each point"),
        (lambda r: pi.summary(r, by=pd.cut(r["x"], [-2, -1])), "no label for any"),
        (lambda r: pi.summary(r, combine="pool"), "Did you mean 'pooled'"),
        (lambda r: pi.summary(r.isel(point=3)), "one point"),
        (lambda r: pi.summary(r.isel(point=[])), "empty"),
        (lambda r: pi.summary(r.where(r["x"] < 0)), "empty"),
        (lambda r: pi.summary(r.where(r["importance"] > 0)), "masked by more than"),
        (lambda r: pi.summary(r.isel(point=slice(9)).drop_vars("prediction")), "lacks"),
    ],
)
def test_refusals(result, call, message):
    with pytest.raises(pi.PatchimpError, match=message):
        call(result)


def test_labels_that_could_follow_either_order_are_refused(store):
    result = pi.importance(linear(**LOGGED), store, target="carbon").sortby("x")
    with pytest.raises(pi.PatchimpError, match="reordered"):
        pi.summary(result, by=result["fold"].values)
    assert len(pi.summary(result, by=result["fold"])) == 9


def test_an_old_result_s_own_metric_is_not_taken_for_a_built_in_one(store):
    own = pi.permutation_importance(binary(), store, target="present", metric=metrics.r2_score)
    old = own.sel(metric=["auc", "r2_score"]).assign_coords(metric=["auc", "tss"])
    assert list(importances(pi.summary(old, metric="tss"))) == list(importances(pi.summary(own)))
    with pytest.raises(pi.PatchimpError, match="your own metric 'tss'"):
        pi.summary(old, metric="tss", by="fold")


def test_show_takes_groups_pools_and_ground_distances(result, tmp_path):
    result.to_zarr(saved := tmp_path / "saved.zarr", consolidated=False)
    options = {"by": "fold", "combine": "pooled", "ci": 0.9, "clusters": "50 m"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    shown = CliRunner().invoke(main, ["show", str(saved), *flags, f"--csv={tmp_path}/table.csv"])
    expected = pi.summary(result, **options)
    assert f"Intervals: {expected.attrs['clusters']}" in shown.output
    written = pd.read_csv(tmp_path / "table.csv", index_col=["group", "feature"])
    pd.testing.assert_frame_equal(written, expected)


@pytest.mark.parametrize("method", [pi.Permutation(draws=2), pi.Shapley(), pi.Effects(bins=5)])
def test_weighted_members_report_as_the_model_that_they_make(store, method):
    members = pi.importance([linear(0.4), linear(1.2, ensemble_weight=3)], store, method)
    whole = pi.importance(linear(1), store, method)
    assert importances(pi.summary(members, combine="pooled")) == pytest.approx(
        importances(pi.summary(whole)), rel=1e-4
    )
    if isinstance(method, pi.Shapley):
        found, expected = (
            pi.plot_dependence(own, "clay").collections[0].get_offsets().data
            for own in (members, whole)
        )
        assert found == pytest.approx(expected, abs=1e-4)


def test_scores_are_pooled_only_on_one_scale(store):
    def pooled(factor, weight=1):
        wide = linear(0.2, lambda s: factor * s, transform="scores", ensemble_weight=weight)
        result = pi.importance([linear(transform="scores"), wide], store, target="present")
        return importances(pi.summary(result, combine="pooled"))

    with pytest.raises(pi.PatchimpError, match="different scales, so their mean"):
        pooled(1000)
    assert pooled(1000, weight=0.001) == pytest.approx(pooled(1))


@pytest.mark.parametrize("method", [pi.Shapley(), pi.Effects(bins=5)])
def test_shares_of_scores_on_different_scales_are_ranked_apart(store, method):
    def table(factor):
        wide = linear(link=lambda signal: factor * signal, transform="scores")
        models = {"narrow": linear(transform="scores"), "wide": wide}
        return pi.summary(pi.importance(models, store, method, target="present"))

    apart = table(1000)
    assert importances(apart.loc["narrow"]) == pytest.approx(importances(table(1)))
    assert importances(apart.loc["wide"]) == pytest.approx(1000 * importances(table(1)), rel=1e-4)


def test_a_masked_part_has_the_interval_of_its_group(result):
    west = result["x"] < 450
    expected = pi.summary(result, by=west, ci=0.95).xs(True, level="group")
    found = pi.summary(result.where(west), ci=0.95)
    pd.testing.assert_frame_equal(found, expected.drop(columns="n_points"))
