import random
import threading
import warnings
from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import ExtraTreeRegressor

import patchimp as pi
from tests.engine.support import saved_answers, start, wait_until
from tests.reference import driver, field, of, rmse

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(200, 3)), columns=["a", "b", "noise"])
CARBON = np.exp(0.6 * TABLE["a"] + 0.3 * TABLE["b"] + 0.1 * RANDOM.normal(size=200)).to_numpy()
TRAIN = np.arange(200) < 120
SEEDS = 42, 43, 44  # of the default draws


def forest(seed=0):
    return RandomForestRegressor(5, max_features=2, random_state=seed)


def fitted(estimator, table=TABLE, target=CARBON, train=TRAIN, **options):
    return pi.Model(estimator.fit(table[train], target[train]), train=train, **options)


def by_hand(make, table, target, train=TRAIN, scored=~TRAIN, seeds=SEEDS, method="predict"):
    """(1 + feature, seed, row, ...), the first with nothing held."""
    tables = [table] + [table.assign(**{name: table[name].iloc[0]}) for name in table]
    return np.array(
        [
            [getattr(make(s).fit(t.loc[train], target[train]), method)(t[scored]) for s in seeds]
            for t in tables
        ]
    )


@pytest.fixture(scope="module")
def seeds():
    """Two seeds of a forest on logarithms, and the same by hand."""
    model = fitted(forest(), target=np.log(CARBON), transform="log")
    result = pi.importance(model, TABLE, pi.Refit(draws=2, seed=7), target=CARBON)
    return result, by_hand(forest, TABLE, np.log(CARBON), seeds=(7, 8))


def rise(predicted, rows=slice(None)):
    errors = np.sqrt(np.square(predicted - np.log(CARBON[~TRAIN]))[..., rows].mean(axis=-1))
    return errors[1:] - errors[0]


def test_a_forest_equals_a_loop_by_hand(seeds):
    result, expected = seeds
    np.testing.assert_allclose(result["prediction"][0], expected[1:])
    np.testing.assert_allclose(result["draw_baseline_prediction"][0], expected[0])
    np.testing.assert_allclose(of(result, "rmse_transform"), rise(expected))


def test_reports_use_each_seeds_own_baseline(seeds, tmp_path):
    result, expected = seeds
    result.to_netcdf(tmp_path / "refit.nc")
    result, first = pi.open_result(tmp_path / "refit.nc"), np.arange(80) < 40

    def importance(table):
        return table["importance"][list(TABLE)]

    part = result.isel(point=first, draw=1)
    np.testing.assert_allclose(importance(pi.summary(part)), rise(expected, first)[:, 1])
    grouped = pi.summary(result, by=first).loc[True]
    np.testing.assert_allclose(importance(grouped), rise(expected, first).mean(axis=1))
    np.testing.assert_allclose(
        grouped["sd_draws"][list(TABLE)], rise(expected, first).std(1, ddof=1)
    )
    assert pi.summary(result, ci=0.95).loc["a", "ci_low"] > 0
    pi.plot(result, ci=0.95)


def test_a_feature_that_no_fit_reads_is_exactly_zero_in_every_report():
    def fit(arrays, target, seed):
        trees = forest(seed).fit(arrays[0][["a", "b"]], target)
        return lambda table: trees.predict(table[["a", "b"]])

    models = [fitted(forest(), train=np.arange(200) % 2 == n) for n in range(2)]
    result = pi.importance(models, TABLE, pi.Refit(fit, draws=3), target=CARBON)
    for options in ({}, {"combine": "pooled"}, {"by": TABLE["b"] > 0}):
        table = pi.summary(result, ci=0.9, **options).query("feature == 'noise'")
        np.testing.assert_allclose(table[["importance", "sd_draws", "ci_high"]], 0, atol=1e-12)


def test_two_copies_of_a_driver_are_needed_only_together():
    table = TABLE.assign(copy=TABLE["a"] + 0.01 * TABLE["noise"].to_numpy()[::-1])
    call = {"models": fitted(Ridge(), table, np.log(CARBON)), "data": table, "method": pi.Refit()}
    alone = pi.summary(pi.importance(**call, target=np.log(CARBON)))["importance"]
    both = pi.importance(**call, target=np.log(CARBON), groups={"both": ["a", "copy"]})
    assert alone[["a", "copy"]].abs().max() < 0.005
    assert pi.summary(both)["importance"]["both"] > 0.3


@pytest.mark.slow
def test_a_cnn_that_seeds_pytorch_equals_a_loop_by_hand():
    torch = pytest.importorskip("torch")

    def fit(arrays, target, seed):
        torch.manual_seed(seed)
        net = torch.nn.Sequential(
            torch.nn.Conv2d(3, 4, 5), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 1)
        )
        x, y = torch.tensor(arrays[0]), torch.tensor(target, dtype=torch.float32)
        optimiser = torch.optim.SGD(net.parameters(), 0.05)
        for _ in range(30):
            rows = torch.randperm(len(x))[:64]
            optimiser.zero_grad()
            (net(x[rows])[:, 0] - y[rows]).square().mean().backward()
            optimiser.step()
        return net

    store = field(200)
    inputs, target = pi.Inputs([5]).fit(store, TRAIN), store["soc"].values
    model = pi.Model(fit(inputs.arrays(store, TRAIN), target[TRAIN], 0), inputs, train=TRAIN)
    state = torch.get_rng_state()
    with dask.config.set(num_workers=4):
        result = pi.importance(model, store, pi.Refit(fit, draws=2, seed=1))
    assert torch.equal(state, torch.get_rng_state())

    def error(held, seed):
        [x] = inputs.arrays(store)
        x[:, held] = 0
        net = fit([x[TRAIN]], target[TRAIN], seed)
        return rmse(target[~TRAIN], net(torch.tensor(x[~TRAIN])).detach().numpy()[:, 0])

    expected = [[error([held], seed) - error([], seed) for seed in (1, 2)] for held in range(3)]
    np.testing.assert_allclose(of(result), expected, atol=1e-5)


SHARED = forest()


def seeds_numpy(arrays, target, seed):
    np.random.seed(seed)  # noqa: NPY002
    return forest(None).fit(*arrays, target)


def seeds_nothing(arrays, target, seed):
    return forest(None).fit(*arrays, target)


def trains_one_object(arrays, target, seed):
    return SHARED.set_params(random_state=seed).fit(*arrays, target)


@pytest.mark.parametrize("fit", [seeds_numpy, seeds_nothing, trains_one_object])
def test_threads_do_not_change_fits_that_share_state(fit):
    def make(seed):
        np.random.seed(seed)  # noqa: NPY002
        return forest(seed if fit is trains_one_object else None)

    state = random.getstate()
    with dask.config.set(num_workers=4):
        result = pi.importance(fitted(forest()), TABLE, pi.Refit(fit, draws=3), target=CARBON)
    assert random.getstate() == state
    expected = by_hand(make, TABLE, CARBON)
    np.testing.assert_allclose(result["prediction"][0], expected[1:])


def test_clones_of_known_estimators_are_fitted_at_once(monkeypatch):
    model, calls, meeting = fitted(Ridge()), [], threading.Barrier(2, timeout=30)

    def meet(*arguments, real=Ridge.fit):
        calls.append(meeting.wait())
        return real(*arguments)

    monkeypatch.setattr(Ridge, "fit", meet)
    with dask.config.set(num_workers=2):
        pi.importance(model, TABLE, pi.Refit(), target=CARBON)
    assert len(calls) == 4


@pytest.mark.parametrize("where", ["fit", "pipeline"])
def test_the_users_own_code_runs_on_the_callers_thread(where):
    threads = set()

    def noted(table):
        threads.add(threading.current_thread())
        return table

    if where == "fit":
        model, method = fitted(Ridge()), pi.Refit(lambda x, y, seed: Ridge().fit(noted(*x), y))
    else:
        model, method = fitted(make_pipeline(FunctionTransformer(noted), Ridge())), pi.Refit()
    pi.importance(model, TABLE, method, target=CARBON)
    assert threads == {threading.current_thread()}


def test_noise_is_not_judged_by_one_fits_luck():
    """With one fit, six of the nine intervals of noise lie above zero."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3300, 10))).add_prefix("v")
    target, train = table["v0"] + rng.normal(0, 0.5, 3300), np.arange(3300) < 300
    model = fitted(RandomForestRegressor(10, max_features="sqrt"), table, target, train)
    result = pi.importance(model, table, pi.Refit(seed=2), target=target)
    is_needed = pi.summary(result, ci=0.95)["ci_low"] > 0
    assert is_needed["v0"]
    assert is_needed.drop("v0").sum() <= 1


def booster(library, **options):
    module = pytest.importorskip(library)
    if library == "catboost":
        return module.CatBoostRegressor(10, verbose=0, allow_writing_files=False, **options)
    if library == "lightgbm":
        return module.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1, **options)
    return module.XGBRegressor(n_estimators=5, n_jobs=1, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("make", "draws"),
    [
        (lambda: make_pipeline(StandardScaler(), Ridge()), 1),
        (lambda: Lasso(0.01), 1),
        (KNeighborsRegressor, 1),
        (lambda: GaussianProcessRegressor(alpha=0.1), 1),
        (lambda: booster("xgboost"), 1),
        (lambda: make_pipeline(StandardScaler(), Ridge(solver="sag")), 3),
        (lambda: GridSearchCV(Ridge(), {"solver": ["sag"]}, cv=2), 3),
        (lambda: GridSearchCV(forest(), {"random_state": [0]}, cv=2), 3),
        (lambda: Lasso(0.01, selection="random"), 3),
        (lambda: booster("xgboost", colsample_bynode=0.5), 3),
    ],
)
def test_one_draw_is_the_default_only_where_more_would_be_the_same(make, draws):
    call = {"models": fitted(make()), "data": TABLE, "target": CARBON, "features": "noise"}
    result = pi.importance(**call, method=pi.Refit())
    assert result.sizes["draw"] == draws
    assert f"{draws} draw" in result.attrs["method"]
    two_fits = pi.importance(**call, method=pi.Refit(draws=2))["draw_baseline_prediction"][0]
    assert np.array_equal(*two_fits) == (draws == 1)


@pytest.mark.slow
@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize(
    ("library", "spelling", "options"),
    [
        ("catboost", "random_seed", {}),
        ("catboost", "random_state", {}),
        ("catboost", None, {}),
        ("xgboost", "seed", {"subsample": 0.5}),
        ("lightgbm", "seed", {"subsample": 0.5, "subsample_freq": 1}),
        ("lightgbm", "bagging_seed", {"subsample": 0.5, "subsample_freq": 1}),
    ],
)
def test_each_librarys_own_seed_is_set(library, spelling, options, in_pipeline):
    def make(seed):
        estimator = booster(library, **{spelling or "random_seed": seed}, **options)
        return make_pipeline(estimator) if in_pipeline else estimator

    given = make(1) if spelling else booster(library)
    result = pi.importance(fitted(given), TABLE, pi.Refit(draws=2), target=CARBON, features="a")
    expected = by_hand(make, TABLE, CARBON, seeds=(42, 43))[0]
    assert not np.array_equal(*expected)
    np.testing.assert_allclose(result["draw_baseline_prediction"][0], expected, rtol=1e-6)


@pytest.mark.parametrize("given", ["to the model", "to fit", "in a pipeline", "as codes"])
def test_catboost_with_categories(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    is_sand = TABLE["b"] > 0
    soil = np.where(is_sand, 4, 7) if given == "as codes" else np.where(is_sand, "sand", "clay")
    table = TABLE[["a"]].assign(soil=soil)

    def make(seed):
        estimator = booster("catboost", random_seed=seed, cat_features=["soil"])
        return make_pipeline(estimator) if given == "in a pipeline" else estimator

    if given == "to fit":
        estimator = booster("catboost").fit(table[TRAIN], CARBON[TRAIN], cat_features=["soil"])
        model = pi.Model(estimator, train=TRAIN)
    else:
        model = fitted(make(0), table)
    result = pi.importance(model, table, pi.Refit(draws=1), target=CARBON)
    expected = by_hand(make, table, CARBON, seeds=[42])
    np.testing.assert_allclose(result["prediction"][0], expected[1:], rtol=1e-6)
    assert not list(tmp_path.iterdir())


def alone_by_hand(make, table=TABLE, target=CARBON, method="predict"):
    """(1 + feature, seed, row, ...), the first with everything held."""
    held = table.assign(**table[TRAIN].mean())
    tables = [held] + [held.assign(**{name: table[name]}) for name in table]
    return np.array([by_hand(make, t, target, method=method)[0] for t in tables])


@pytest.fixture(scope="module")
def alone():
    result = pi.importance(fitted(forest()), TABLE, pi.Refit(only=True), target=CARBON)
    return result, alone_by_hand(forest)


def gain(predicted, rows=slice(None)):
    errors = np.sqrt(np.square(predicted - CARBON[~TRAIN])[..., rows].mean(axis=-1))
    return errors[0] - errors[1:]


def test_only_equals_fits_by_hand(alone):
    result, expected = alone
    np.testing.assert_allclose(result["prediction"][0], expected[1:])
    np.testing.assert_allclose(result["draw_baseline_prediction"][0], expected[0])
    np.testing.assert_allclose(result["full_prediction"][0], by_hand(forest, TABLE, CARBON)[0, 0])
    np.testing.assert_allclose(of(result, "rmse"), gain(expected))


def test_every_report_of_only_is_a_gain(alone, tmp_path):
    result, expected = alone
    result.to_netcdf(tmp_path / "only.nc")
    result, first = pi.open_result(tmp_path / "only.nc"), np.arange(80) < 40
    grouped = pi.summary(result, by=first).loc[True, "importance"]
    np.testing.assert_allclose(grouped[list(TABLE)], gain(expected, first).mean(axis=1))
    assert pi.summary(result, ci=0.8).loc["a", "ci_low"] > 0
    assert pi.plot(result).get_xlabel() == "Drop in root mean squared error"
    assert pi.plot(result, metric="r2").get_xlabel().startswith("Rise in variance explained")


def test_a_map_of_only_shows_the_gain_at_each_point(alone):
    result, expected = alone
    east, north = np.random.default_rng(0).random((2, 80))
    ax = pi.plot_map(result.assign_coords(x=("point", east), y=("point", north)), feature="a")
    errors = np.abs(expected - CARBON[~TRAIN]).mean(axis=1)
    drawn = np.sort(ax.collections[-1].get_array())
    np.testing.assert_allclose(drawn, np.sort(errors[0] - errors[1]))
    assert ax.figure.axes[-1].get_ylabel().startswith("Drop in absolute error")


def test_the_gain_and_the_loss_of_a_lone_feature_are_one_number():
    table = TABLE[["a"]]
    model = fitted(Ridge(), table)
    results = {
        name: pi.importance(model, table, pi.Refit(only=only), target=CARBON)
        for name, only in {"without": False, "alone": True}.items()
    }
    compared = pi.compare(results, ci=0.95).loc["a"]
    assert compared["alone"] > 0.1
    np.testing.assert_allclose(compared[["ci_low_alone", "ci_high_alone"]].tolist(), 0, atol=1e-9)
    assert "gained with it alone" in pi.plot(results, ci=0.95).get_xlabel()


def test_noise_alone_gains_nothing_on_folds_of_unequal_prevalence():
    fold = np.arange(200) // 50
    is_present = np.random.default_rng(1).random(200) < 0.1 + 0.25 * fold
    trains = [fold != number for number in range(4)]
    models = [fitted(RandomForestClassifier(5), target=is_present, train=t) for t in trains]
    with pytest.warns(pi.PatchimpWarning, match="no skill"):
        result = pi.importance(models, TABLE, pi.Refit(only=True, draws=1), target=is_present)
    table = pi.summary(result, ci=0.95)
    predicted = result["prediction"].sum("model")[:, 0]
    expected = [roc_auc_score(is_present, of_feature) - 0.5 for of_feature in predicted]
    np.testing.assert_allclose(table["importance"][list(TABLE)], expected)
    assert (table["ci_low"] < 0).all()


def test_only_holds_the_features_that_are_not_measured(alone):
    result = pi.importance(
        fitted(forest()), TABLE, pi.Refit(only=True), target=CARBON, features="b"
    )
    np.testing.assert_allclose(result["prediction"][0, 0], alone[1][2])


def test_only_with_models_that_refuse_to_fit_constants():
    model = fitted(booster("catboost"), target=np.log(CARBON), transform="log")
    result = pi.importance(model, TABLE, pi.Refit(only=True, draws=1), target=CARBON)
    np.testing.assert_allclose(result["baseline_prediction"], np.log(CARBON[TRAIN]).mean())
    assert pi.summary(result).index[0] == "a"

    def fit(arrays, target, seed):
        varying = arrays[0].columns[arrays[0].nunique() > 1]
        classifier = LinearDiscriminantAnalysis().fit(arrays[0][varying], target)
        return lambda table: classifier.decision_function(table[varying])

    soil = np.digitize(TABLE["a"] + TABLE["noise"][::-1].to_numpy(), [-0.3, 0.5])
    model = pi.Model(fit([TABLE], soil, 0), train=TRAIN, transform="logits", classes=[0, 1, 2])
    result = pi.importance(model, TABLE, pi.Refit(fit, only=True, draws=1), target=soil)
    shares = np.bincount(soil[TRAIN]) / TRAIN.sum()
    log_loss = -np.log(shares[soil[~TRAIN]]).mean()
    assert result["baseline"].sel(metric="log_loss").item() == pytest.approx(log_loss)


def test_forests_in_threads_show_only_true_warnings(recwarn, monkeypatch):
    def fit_after_a_race(*arguments, real=RandomForestRegressor.fit):
        warnings.resetwarnings()  # as threads can leave them, in scikit-learn's job loop
        warnings.warn("A true warning.", stacklevel=1)
        return real(*arguments)

    model, filters = fitted(forest()), list(warnings.filters)
    monkeypatch.setattr(RandomForestRegressor, "fit", fit_after_a_race)
    with dask.config.set(num_workers=4):
        pi.importance(model, TABLE, pi.Refit(), target=CARBON)
    assert {str(warning.message) for warning in recwarn} == {"A true warning."}
    assert warnings.filters == filters


@pytest.mark.slow
def test_every_nested_seed_is_set():
    def make(seed):
        members = [(str(n), ExtraTreeRegressor(random_state=seed + 10_000 * n)) for n in range(2)]
        splits = KFold(2, shuffle=True, random_state=seed)
        grid = {"votingregressor__weights": [[1, 2], [2, 1]]}
        return GridSearchCV(make_pipeline(VotingRegressor(members)), grid, cv=splits)

    model = fitted(make(0))
    result = pi.importance(model, TABLE, pi.Refit(), target=CARBON)
    np.testing.assert_allclose(result["prediction"][0], by_hand(make, TABLE, CARBON)[1:])
    assert model.predictor.cv.random_state == 0


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_a_pipeline_with_text_and_a_dropped_column(dtype):
    soil = pd.Series(np.where(TABLE["b"] > 0, "sand", "clay"), dtype=dtype)
    table = pd.DataFrame({"id": np.arange(200), "a": TABLE["a"], "soil": soil})

    def make(seed):
        encoder = make_column_transformer((OneHotEncoder(), [2]), ("passthrough", [1]))
        return make_pipeline(encoder, Ridge())

    result = pi.importance(fitted(make(0), table), table, pi.Refit(), target=CARBON)
    np.testing.assert_allclose(result["prediction"][0], by_hand(make, table, CARBON)[2:, :1])


def test_training_rows_keep_their_order_and_need_a_target():
    target, train = (
        np.where(np.arange(200) % 7, np.log(CARBON), np.nan),
        np.arange(150) * 7 % 119 + np.arange(150) % 2,
    )
    known = train[~np.isnan(target[train])]
    model = pi.Model(forest().fit(TABLE.loc[known], target[known]), train=train, rows=~TRAIN)
    result = pi.importance(model, TABLE, pi.Refit(), target=target)
    expected = by_hand(forest, TABLE, target, known, ~TRAIN & ~np.isnan(target))
    np.testing.assert_allclose(result["prediction"][0], expected[1:])


def test_weights_reach_the_metric_and_a_fit_that_names_them():
    weights = np.linspace(0, 1, 200)

    def fit(arrays, target, seed, weights):
        return LinearRegression().fit(*arrays, target, sample_weight=weights)

    result = pi.importance(fitted(Ridge()), TABLE, pi.Refit(fit), target=CARBON, weights=weights)
    errors = []
    for table in (TABLE, TABLE.drop(columns="a")):
        predicted = fit([table[TRAIN]], CARBON[TRAIN], 0, weights[TRAIN]).predict(table[~TRAIN])
        errors.append(np.average((predicted - CARBON[~TRAIN]) ** 2, weights=weights[~TRAIN]) ** 0.5)
    assert of(result)[0, 0] == pytest.approx(errors[1] - errors[0])


@pytest.mark.parametrize("encoded", [False, True])
def test_a_fold_that_lacks_a_class(encoded):
    soil = np.array(["clay", "loam", "sand"])[np.digitize(TABLE["a"], [-0.3, 0.5])]
    soil[190:194] = "bog"
    codes, classes = pd.factorize(soil[TRAIN])
    learnt = np.append(codes, [0] * 80) if encoded else soil
    make = partial(RandomForestClassifier, 5)
    other = fitted(LogisticRegression(), target=soil, train=~TRAIN)
    model = fitted(make(), target=learnt, classes=list(classes) if encoded else None)
    result = pi.importance([model, other], TABLE, pi.Refit(), target=soil)
    expected = by_hand(lambda s: make(random_state=s), TABLE, learnt, method="predict_proba")
    found = result["prediction"].isel(model=0, point=~TRAIN)
    np.testing.assert_allclose(
        found.sel(label=classes if encoded else sorted(classes)), expected[1:]
    )
    assert not found.sel(label="bog").any()


@pytest.mark.parametrize("library", ["sklearn", "xgboost"])
def test_a_target_of_true_and_false(library):
    """XGBoost calls these classes 0 and 1."""
    from xgboost import XGBClassifier

    def make(seed):
        kind = XGBClassifier if library == "xgboost" else RandomForestClassifier
        return kind(n_estimators=5, random_state=seed, n_jobs=1)

    model = fitted(make(0), target=CARBON > 1)
    result = pi.importance(model, TABLE, pi.Refit(draws=3), target=CARBON > 1)
    expected = by_hand(make, TABLE, CARBON > 1, method="predict_proba")
    np.testing.assert_allclose(result["prediction"][0], expected[1:, ..., 1], atol=1e-6)


def test_a_model_whose_clone_would_be_another_model_is_refused():
    gam = pytest.importorskip("pygam").LinearGAM()
    with pytest.raises(pi.PatchimpError, match="cannot be cloned"):
        pi.importance(fitted(gam), TABLE, pi.Refit(), target=CARBON)


def test_named_inputs_and_a_raster_of_codes():
    cover = np.where(np.arange(200) % 3, 8, 3)[:, None, None].repeat(5, 1).repeat(5, 2)
    store, seen = field(200).assign(cover=(("point", "row", "col"), cover)), []

    def predict(patches, cover):
        return driver(patches)

    def fit(arrays, target, seed):
        seen.append(np.unique(arrays["cover"]).tolist())
        return predict

    model = pi.Model(predict, pi.Inputs({"patches": 5, "cover": "cover"}), train=TRAIN)
    pi.importance(model, store, pi.Refit(fit, draws=1), features="cover")
    assert sorted(seen) == [[3, 8], [8]]


def test_several_targets_with_gaps():
    both = pd.DataFrame({"carbon": CARBON, "clay": TABLE["b"].where(TABLE.index % 5 > 0)})
    complete = TRAIN & both["clay"].notna().to_numpy()
    model = pi.Model(Ridge().fit(TABLE[complete], both[complete]), train=TRAIN)
    result = pi.importance(model, TABLE.join(both), pi.Refit(), target=list(both))
    expected = by_hand(lambda seed: Ridge(), TABLE, both.to_numpy(), complete, seeds=[42])
    np.testing.assert_allclose(result["prediction"][0], expected[1:])


@pytest.mark.parametrize(
    ("model", "fit", "message"),
    [
        (pi.Model(Ridge().fit(TABLE, CARBON)), None, "Name them with Model"),
        (pi.Model(lambda t: t["a"], train=TRAIN), None, "cannot be cloned"),
        (fitted(FrozenEstimator(Ridge().fit(TABLE, CARBON))), None, "frozen"),
        (fitted(Ridge()), lambda arrays, target: None, "must be a function fit"),
        (fitted(Ridge()), lambda arrays, target, seed: None, "returned None"),
        (fitted(Ridge()), lambda arrays, target, seed: 1 / 0, "with ZeroDivisionError"),
        (fitted(Ridge()), lambda *_: lambda t: t["a"] * np.nan, "non-finite"),
    ],
)
def test_refusals(model, fit, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.importance(model, TABLE, pi.Refit(fit), target=CARBON)


def test_an_estimate_fits_once():
    calls = []

    def fit(arrays, target, seed):
        calls.append(seed)
        return Ridge().fit(*arrays, target)

    estimate = pi.estimate(fitted(Ridge()), TABLE, pi.Refit(fit, draws=2), target=CARBON)
    assert (len(calls), estimate.predictions) == (1, 8 * 80)


@pytest.mark.slow
@pytest.mark.parametrize("only", [False, True])
def test_out_never_serves_a_changed_fit(tmp_path, only):
    seeds, settings = [], tmp_path / "alpha.txt"

    def fit(arrays, target, seed):
        seeds.append(seed)
        return Ridge(float(settings.read_text())).fit(*arrays, target)

    def run():
        method = pi.Refit(fit, only=only)
        return pi.importance(fitted(Ridge()), TABLE, method, target=CARBON, out=tmp_path / "out")

    settings.write_text("1")
    first = run().load()
    seeds.clear()
    xr.testing.assert_equal(run(), first)
    assert seeds == [42]
    settings.write_text("1000")
    with pytest.raises(pi.PatchimpError, match="a fit that was repeated as a check"):
        run()


def test_the_user_can_vouch_for_a_fit_that_never_repeats(tmp_path):
    unused_seeds = iter(range(100))

    def run(**options):
        method = pi.Refit(lambda x, y, seed: forest(next(unused_seeds)).fit(*x, y), **options)
        return pi.importance(fitted(Ridge()), TABLE, method, target=CARBON, out=tmp_path / "out")

    first = run().load()
    with pytest.raises(pi.PatchimpError, match="give Refit verify=False"):
        run()
    xr.testing.assert_equal(run(verify=False), first)


def test_out_never_serves_changed_parameters_or_training_rows(tmp_path):
    call = {"data": TABLE, "method": pi.Refit(), "target": CARBON, "out": tmp_path / "out"}
    trees = forest().fit(TABLE[:120], CARBON[:120])
    pi.importance(pi.Model(trees, train=range(120)), **call)
    with pytest.raises(pi.PatchimpError, match="the training rows of model"):
        pi.importance(pi.Model(trees, train=range(119, -1, -1)), **call)
    with pytest.raises(pi.PatchimpError, match="a fit that was repeated"):
        pi.importance(pi.Model(trees.set_params(max_depth=2), train=range(120)), **call)


SCRIPT = """
import pathlib, time
import numpy as np

HERE = pathlib.Path(__file__).parent

def fit(arrays, target, seed):
    while not (HERE / "hurry").exists() and len(list(HERE.glob("fit-*"))) > 2:
        time.sleep(0.01)
    (HERE / f"fit-{time.monotonic_ns()}").touch()
    weights = np.linalg.lstsq(arrays[0].mean(axis=(2, 3)), target)[0]
    return lambda x: x.mean(axis=(2, 3)) @ weights

def build():
    return lambda x: x[:, 0].mean(axis=(1, 2))
"""


@pytest.mark.slow
def test_a_killed_job_repeats_no_finished_fit(tmp_path, monkeypatch):
    pi.save_store(field(200, half=TRAIN.astype(int)), tmp_path / "store.zarr")
    (tmp_path / "line.py").write_text(SCRIPT)
    (job := tmp_path / "job.toml").write_text(
        'data = "store.zarr"\nout = "out.zarr"\n[refit]\nfit = "line.py:fit"\ndraws = 2\n'
        '[models.line]\nload = "line.py:build"\ntrain = { half = 1 }\n'
    )
    with start("run", job) as run:
        wait_until(lambda: len(saved_answers(tmp_path / "out.zarr")) >= 3 or run.poll())
        run.kill()
    finished, begun = len(saved_answers(tmp_path / "out.zarr")), len([*tmp_path.glob("fit-*")])
    (tmp_path / "hurry").touch()
    shown, errors = start("run", job).communicate()
    assert "Refit, 2 draws" in shown, errors
    checking_fits = 1
    assert len([*tmp_path.glob("fit-*")]) - begun - checking_fits == 8 - finished < 6
    assert pi.summary(pi.open_result(tmp_path / "out.zarr")).index[0] == "a"


def test_a_cluster_and_a_lazy_run_give_the_same(cluster, tmp_path):
    pi.save_store(store := field(200), tmp_path / "store.zarr")
    inputs = pi.Inputs([1, 5], layout="table").fit(store, TRAIN)
    trees = clone(SHARED).fit(*inputs.arrays(store, TRAIN), store["soc"][TRAIN])
    call = pi.Model(trees, inputs, train=TRAIN), tmp_path / "store.zarr", pi.Refit(draws=2)
    expected = pi.importance(*call, compute=False).compute()
    with dask.config.set(scheduler=cluster), cluster.as_current():
        xr.testing.assert_allclose(pi.importance(*call, out=tmp_path / "out"), expected)
