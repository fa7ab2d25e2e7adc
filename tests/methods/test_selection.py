import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score

import patchimp as pi
from patchimp._cli import main
from tests.reference import field

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(150, 6)), columns=["n1", "a", "n2", "b", "n3", "n4"])
CARBON = (2 * TABLE["a"] + TABLE["b"] + 0.5 * RANDOM.normal(size=150)).to_numpy()
FOLD = np.arange(150) % 3


def folds(make=LinearRegression, table=TABLE, target=CARBON, fold=FOLD, **options):
    trains = [fold != number for number in np.unique(fold)]
    return [pi.Model(make().fit(table[t], target[t]), train=t, **options) for t in trains]


def kept(last_size, size):
    return list(last_size["feature"].values[last_size.values <= size])


@pytest.fixture(scope="module")
def result():
    return pi.importance(folds(), TABLE, pi.Selection(), target=CARBON)


def test_the_drivers_outlast_the_noise(result):
    assert result["size"].values.tolist() == [6, 5, 4, 3, 2, 1]
    assert result["last_size"].sel(feature=["a", "b"]).values.tolist() == [1, 2]
    assert (result["fold_last_size"].sel(feature=["a", "b"]) == [1, 2]).all()
    assert result["selected"].dims == ("feature",)
    assert result["selected"].sel(feature=["a", "b"]).all()
    assert result["selected"].sum() == result["selected_size"] < 6


def test_each_size_is_scored_by_fits_on_just_its_features(result):
    skills = []
    for size in result["size"].values:
        predicted = np.empty(150)
        for fold in range(3):
            columns, train = kept(result["fold_last_size"][fold], size), fold != FOLD
            line = LinearRegression().fit(TABLE.loc[train, columns], CARBON[train])
            predicted[~train] = line.predict(TABLE.loc[~train, columns])
        saved = result["size_prediction"].sel(size=size).sum("model")
        np.testing.assert_allclose(saved, predicted)
        skills.append(r2_score(CARBON, predicted))
    np.testing.assert_allclose(result["skill"].sel(metric="r2"), skills)
    assert result["selected_size"] == result["size"][np.argmax(skills)]


@pytest.mark.slow
def test_a_folds_path_never_sees_its_held_out_rows():
    def run(target, table):
        return pi.importance(folds(), table, pi.Selection(), target=target).isel(model=0)

    is_held_out = FOLD == 0
    noise = np.random.default_rng(1).normal(size=150)
    first = run(noise, TABLE)
    other_target = run(np.where(is_held_out, 9 * TABLE["n3"], noise), TABLE)
    other_table = run(noise, TABLE.mul(np.where(is_held_out, -9, 1), axis=0))
    xr.testing.assert_equal(first["size_prediction"], other_target["size_prediction"])
    xr.testing.assert_equal(first["fold_last_size"], other_table["fold_last_size"])
    assert other_target["last_size"].sel(feature="n3") == 1  # the last path sees every row


def test_inner_folds_are_the_users_own_and_take_turns():
    fits = []

    def fit(arrays, target, seed):
        fits.append(tuple(np.unique(FOLD[np.isin(CARBON, target)])))
        return LinearRegression().fit(*arrays, target)

    pi.importance(folds(), TABLE, pi.Selection(fit, drop=0.5), target=CARBON)  # sizes 6, 3, 2, 1
    counts = pd.Series(fits).value_counts().to_dict()
    # A fold's path has four fits on its two folds and three on one. The last has three on two.
    assert counts == {(0, 1): 5, (0, 2): 5, (1, 2): 5, (0,): 2, (1,): 3, (2,): 4, (0, 1, 2): 1}


def test_rows_at_one_site_never_rank_features_for_each_other():
    site, train, fitted_rows = np.arange(150) // 3, np.arange(150) < 120, []
    east, north = np.random.default_rng(0).uniform(0, 1e4, (2, 50))[:, site]

    def fit(arrays, target, seed):
        fitted_rows.append(np.isin(CARBON, target))
        return LinearRegression().fit(*arrays, target)

    model = pi.Model(LinearRegression().fit(TABLE[train], CARBON[train]), train=train)
    store = pi.from_table(TABLE, target=CARBON, x=east, y=north, crs=32633)
    result = pi.importance(model, store, pi.Selection(fit))
    assert result["selected"].sel(feature=["a", "b"]).all()
    assert len({tuple(rows) for rows in fitted_rows}) == 2 + 2 * 5
    assert all(np.isin(np.bincount(site, rows), [0, 3]).all() for rows in fitted_rows)


@pytest.mark.slow
def test_the_selected_skill_does_not_flatter_the_best_size():
    """Each size has its own useless predictions, of which the best looks good by luck."""
    best, reported = [], []
    for seed in range(6):
        is_present = np.random.default_rng(seed).random(150) < 0.5

        def fit(arrays, target, seed):
            size = (arrays[0].nunique() > 1).sum()
            name = arrays[0].nunique().idxmax()
            return lambda table: 0.5 + np.sin(99 * size * table[name].to_numpy()) / 3

        models = folds(LogisticRegression, target=is_present)
        result = pi.importance(models, TABLE, pi.Selection(fit), target=is_present)
        best.append(result["skill"].sel(metric="auc").max())
        reported.append(result["selected_skill"].sel(metric="auc"))
    assert np.mean(best) > 0.54
    assert np.mean(reported) == pytest.approx(0.5, abs=0.025)


def test_a_size_that_is_always_best_has_its_own_skill():
    table = TABLE[["a", "b"]]
    result = pi.importance(folds(table=table), table, pi.Selection(), target=CARBON)
    np.testing.assert_allclose(result["selected_skill"], result["skill"].sel(size=2))


def test_a_layer_that_varies_only_between_the_folds_is_kept():
    fold = np.arange(150) // 30
    table = TABLE.assign(rain=fold)
    target = 3 * fold + TABLE["b"].to_numpy()
    result = pi.importance(
        folds(table=table, target=target, fold=fold), table, pi.Selection(), target=target
    )
    assert result["last_size"].sel(feature="rain") == 1


def test_groups_go_together_and_other_features_always_stay():
    call = {"target": CARBON, "groups": {"pair": ["b", "n1"]}, "features": ["pair", "n?"]}
    result = pi.importance(folds(), TABLE, pi.Selection(), **call)
    assert kept(result["last_size"], 1) == ["pair"]
    train, columns = FOLD != 0, ["a", "b", "n1"]
    line = LinearRegression().fit(TABLE.loc[train, columns], CARBON[train])
    saved = result["size_prediction"].sel(size=1)[0, ~train]
    np.testing.assert_allclose(saved, line.predict(TABLE.loc[~train, columns]))


@pytest.mark.slow
def test_weights_a_transform_and_the_users_metric():
    weights, target = np.arange(150) % 4, np.exp(CARBON / 3)
    models = folds(target=CARBON / 3, transform="log")
    result = pi.importance(models, TABLE, pi.Selection(), target=target, weights=weights)
    assert result.attrs["ranked_by"] == "rmse_transform"
    predicted = result["size_prediction"].sum("model").values
    squares = np.average((predicted - CARBON / 3) ** 2, axis=1, weights=weights)
    np.testing.assert_allclose(result["skill"].sel(metric="rmse_transform"), np.sqrt(squares))
    in_units = [r2_score(target, np.exp(row), sample_weight=weights) for row in predicted]
    np.testing.assert_allclose(result["skill"].sel(metric="r2"), in_units)

    method = pi.Selection(metric=r2_score)
    own = pi.importance(models, TABLE, method, target=target, weights=weights)
    np.testing.assert_allclose(own["skill"].sel(metric="r2_score"), own["skill"].sel(metric="r2"))


@pytest.mark.slow
@pytest.mark.parametrize("cuts", [[0], [-1, 1]])
def test_classes(cuts):
    soil = np.array(["clay", "loam", "sand"])[np.digitize(CARBON, cuts)]
    result = pi.importance(
        folds(LogisticRegression, target=soil), TABLE, pi.Selection(), target=soil
    )
    assert list(pi.summary(result).index[:2]) == ["a", "b"]
    predicted = result["size_prediction"].sum("model").values
    if len(cuts) == 1:
        expected = [roc_auc_score(soil == "loam", of_size) for of_size in predicted]
    else:
        expected = -np.log(predicted[:, np.arange(150), np.digitize(CARBON, cuts)]).mean(axis=1)
    np.testing.assert_allclose(result["skill"].sel(metric=result.attrs["ranked_by"]), expected)


def test_a_class_that_only_one_inner_fold_holds_stays_in_its_fit():
    from xgboost import XGBClassifier

    soil = np.where(np.arange(150) < 2, 0, 1 + (CARBON > 0))
    models = folds(lambda: XGBClassifier(n_estimators=3, n_jobs=1), target=soil)
    result = pi.importance(models, TABLE, pi.Selection(drop=0.9), target=soil)
    assert kept(result["last_size"], 1) == ["a"]


def test_targets_in_other_units_count_alike():
    both = pd.DataFrame(
        {"carbon": 1000 * CARBON, "ph": TABLE["n4"] + 0.1 * TABLE["n1"][::-1].values}
    )
    models = folds(target=both.to_numpy())
    result = pi.importance(models, TABLE.join(both), pi.Selection(), target=list(both))
    assert kept(result["last_size"], 3) == ["a", "b", "n4"]
    assert result["selected"].sel(feature="n4")
    skill = pi.summary(result, metric="r2")["selected_skill"]
    assert skill["ph", "a"] == result["selected_skill"].sel(metric="r2", target="ph") > 0.95
    assert "% of that with all features" in pi.plot(result).get_ylabel()


def test_each_family_makes_its_own_choice(result):
    families = {"all": folds(), "no a": folds(table=TABLE.drop(columns="a"))}
    both = pi.importance(families, TABLE, pi.Selection(), target=CARBON)
    table = pi.summary(both)
    pd.testing.assert_frame_equal(table.loc["all"], pi.summary(result))
    assert (table.loc["no a"].index[[0, -1]] == ["b", "a"]).all()
    compared = pi.compare(both)
    assert compared.loc["b", ["ranking_all", "ranking_no a"]].tolist() == [2, 1]
    assert compared.loc["a", ["selected_all", "selected_no a"]].tolist() == [True, False]
    assert compared.loc["a", "selected_skill_all"] == table.loc[("all", "a"), "selected_skill"]
    assert [text.get_text() for text in pi.plot(both).get_legend().texts] == ["all", "no a"]


def test_the_table_and_the_figures_of_a_saved_result(result, tmp_path):
    result.to_netcdf(tmp_path / "selection.nc")
    saved = pi.open_result(tmp_path / "selection.nc")
    table, size = pi.summary(saved, metric="r2"), result["selected_size"].item()
    assert table["last_size"].tolist() == table["ranking"].tolist() == [1, 2, 3, 4, 5, 6]
    assert table["selected"].tolist() == [True] * size + [False] * (6 - size)
    assert table["n_folds_selected"].sum() == 3 * size
    assert (table["selected_skill"] == result["selected_skill"].sel(metric="r2").item()).all()
    pd.testing.assert_frame_equal(pi.summary(saved.sel(metric="r2")), table)

    line = pi.plot(saved, metric="r2").lines[0]
    np.testing.assert_allclose(
        line.get_xydata().T, [result["size"], result["skill"].sel(metric="r2")]
    )
    assert [bar.get_width() for bar in pi.plot(saved, kind="bar").patches] == [5, 4, 3, 2, 1, 0]
    permuted = pi.importance(folds(), TABLE, target=CARBON)
    assert pi.compare({"kept": saved, "swapped": permuted}).loc["b", "ranking_swapped"] == 2


def test_the_figures_say_what_was_selected_and_with_what_skill(result):
    def caption(ax):
        return ax.texts[-1].get_text().replace("\n", " ")

    table = pi.summary(result, metric="r2")
    bars = pi.plot(result, kind="bar", metric="r2")
    assert [bar.get_fill() for bar in bars.patches] == table["selected"].tolist()
    assert f"Baseline variance explained: {table['baseline'].iloc[0]:.3f} (" in caption(bars)

    sizes = pi.plot(result, metric="r2", top=1, labels={"a": "Clay, %"})
    size = table["selected"].sum()
    assert f"{size} of 6 features (Clay, %; and {size - 1} more)" in caption(sizes)
    assert "the best size by root mean squared error." in caption(sizes)

    drivers = TABLE[["a", "b"]]
    both_kept = pi.importance(folds(table=drivers), drivers, pi.Selection(), target=CARBON)
    assert "Selected: all 2 features, with" in caption(pi.plot(both_kept))


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (lambda result: pi.summary(result, ci=0.95), "no interval"),
        (lambda result: pi.summary(result, by=FOLD), "a part of them"),
        (lambda result: pi.summary(result.isel(point=slice(50))), "a part of them"),
        (lambda result: pi.summary(result.where(result["observed"] > 0)), "a part of them"),
        (lambda result: pi.summary(result.sel(size=[3, 2])), "a part of them"),
    ],
)
def test_reports_that_do_not_follow_are_refused(result, report, message):
    with pytest.raises(pi.PatchimpError, match=message):
        report(result)


@pytest.mark.parametrize("drop", [0, 1, 30, "0.3", np.nan])
def test_drop_is_a_share(drop):
    with pytest.raises(pi.PatchimpError, match="between 0 and 1"):
        pi.Selection(drop=drop)


@pytest.mark.filterwarnings("ignore::patchimp.PatchimpWarning")
def test_calls_with_nothing_to_choose_or_to_score_on_are_refused():
    with pytest.raises(pi.PatchimpError, match="at least two features"):
        pi.importance(folds(), TABLE, pi.Selection(), target=CARBON, features="a")
    with pytest.raises(pi.PatchimpError, match="some of its training rows"):
        pi.importance(folds(rows=FOLD >= 0), TABLE, pi.Selection(), target=CARBON)
    is_present = np.isin(np.arange(150), [0, 1])
    models = folds(LogisticRegression, target=is_present, fold=np.arange(150) % 2)
    with pytest.raises(pi.PatchimpError, match="varies on both sides"):
        pi.importance(models, TABLE, pi.Selection(), target=is_present)


def test_an_estimate_takes_two_fits_for_each_model():
    seeds = []

    def fit(arrays, target, seed):
        seeds.append(seed)
        return Ridge().fit(*arrays, target)

    assert pi.estimate(folds(), TABLE, pi.Selection(fit), target=CARBON).core_seconds > 0
    assert len(seeds) == 2 * 3


def test_a_stopped_run_keeps_its_finished_paths(result, tmp_path):
    state = {"fits": 0, "most": 25, "alpha": 0}

    def fit(arrays, target, seed):
        state["fits"] += 1
        if state["fits"] > state["most"]:
            raise KeyboardInterrupt
        return LinearRegression().fit(*arrays, target + state["alpha"])

    def run(**changes):
        state.update(changes, fits=0)
        method, out = pi.Selection(fit), tmp_path / "out"
        return pi.importance(folds(), TABLE, method, target=CARBON, out=out)

    with pytest.raises(KeyboardInterrupt):
        run()
    with pytest.raises(pi.PatchimpError, match="give Selection verify=False"):
        run(alpha=1, most=99)
    xr.testing.assert_allclose(run(alpha=0), result)
    assert state["fits"] < 3 * 11 + 6
    xr.testing.assert_allclose(run(), result)
    assert state["fits"] == 3


def test_a_job_file(tmp_path):
    TABLE.assign(carbon=CARBON, fold=FOLD).to_csv(tmp_path / "plots.csv", index=False)
    (tmp_path / "line.py").write_text(
        "from sklearn.linear_model import Ridge\n"
        "def fit(arrays, target, seed):\n    return Ridge().fit(*arrays, target)\n"
        "def build():\n    return lambda table: table['a']\n"
    )
    (job := tmp_path / "job.toml").write_text(
        'data = "plots.csv"\ntarget = "carbon"\nout = "out.zarr"\n'
        '[selection]\nfit = "line.py:fit"\ndrop = 0.5\n'
        '[models.line]\nload = "line.py:build"\ntrain = { fold = [0, 1] }\n'
        'inputs = { parts = ["a", "b", "n1", "n2"], layout = "table" }\n'
    )
    ran = CliRunner().invoke(main, ["run", str(job)])
    assert "dropping 50% a round" in ran.output, ran.output
    assert kept(pi.open_result(tmp_path / "out.zarr")["last_size"], 2) == ["a", "b"]


def test_a_cluster_threads_and_a_lazy_run_agree_on_patches(cluster, tmp_path):
    pi.save_store(store := field(150), tmp_path / "store.zarr")
    models = []
    for train in (FOLD != 0, FOLD != 1):
        inputs = pi.Inputs([1, 5], layout="table").fit(store, train)
        trees = RandomForestRegressor(5).fit(*inputs.arrays(store, train), store["soc"][train])
        models.append(pi.Model(trees, inputs, train=train))
    call = models, tmp_path / "store.zarr", pi.Selection()
    expected = pi.importance(*call)
    assert kept(expected["last_size"], 1) == ["a"]
    lazy = pi.importance(*call, compute=False)
    assert dask.is_dask_collection(lazy["selected"])
    xr.testing.assert_allclose(lazy.compute(), expected)
    with dask.config.set(scheduler=cluster), cluster.as_current():
        xr.testing.assert_allclose(pi.importance(*call, out=tmp_path / "out"), expected)
