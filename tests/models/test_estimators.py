"""scikit-learn's estimators and their like, against a naive loop."""

import copy
import pickle
import sys
import warnings

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
from pygam import LinearGAM, LogisticGAM, l, s
from sklearn import config_context
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import patchimp as pi
from patchimp._models.adapters import adapt
from tests.models.tables import NUMBERS, assert_matches_loop

# scikit-learn warns where a model fitted on a frame gets an array, and the other way round.
pytestmark = pytest.mark.filterwarnings("error:.*feature names")


def run(model, data, target="carbon", **options):
    return pi.permutation_importance(model, data, target=target, draws=2, **options)


def test_published_diabetes_importances():
    data = load_diabetes(as_frame=True)
    fitted_on, held_out = train_test_split(data.frame, random_state=0)
    names = data.feature_names
    model = Ridge(alpha=1e-2).fit(fitted_on[names], fitted_on["target"])
    # scikit-learn shuffles its index in place, and applies it to the column already shuffled.
    shuffler = np.random.RandomState(np.random.RandomState(0).randint(2**31))
    index, order, donors = np.arange(len(held_out)), np.arange(len(held_out)), []
    for _ in range(30):
        shuffler.shuffle(index)
        order = order[index]
        donors.append(order)

    result = pi.permutation_importance(
        model, held_out, target="target", donors=np.array(donors), metric="r2"
    )

    found = pi.summary(result)["importance"]
    published = {"s5": 0.204, "bmi": 0.176, "bp": 0.088, "sex": 0.056}
    assert found.head(4).round(3).to_dict() == published
    peer = permutation_importance(
        model, held_out[names], held_out["target"], n_repeats=30, random_state=0
    )
    np.testing.assert_allclose(found[names], peer.importances_mean, atol=1e-10)


@pytest.mark.parametrize("model", [LinearRegression(), make_pipeline("passthrough", Ridge())])
def test_columns_are_matched_by_name(model, train, test):
    model.fit(train[NUMBERS], train["carbon"])
    result = run(model, test[test.columns[::-1]])
    assert_matches_loop(result, test, lambda rows: model.predict(rows[NUMBERS]), NUMBERS)


def test_a_column_that_the_inputs_lack_is_named(train, test):
    model = LinearRegression().fit(train[NUMBERS], train["carbon"])
    with pytest.raises(pi.PatchimpError, match="fitted on 'slope', which it is not given"):
        run(pi.Model(model, pi.Inputs(NUMBERS[1:], layout="table")), test)


@pytest.mark.parametrize("fitted_on", ["array", "numbered frame", "frame"])
def test_frames_and_arrays_give_one_answer(fitted_on, train, test):
    values = train[NUMBERS].to_numpy()
    given = {"array": values, "numbered frame": pd.DataFrame(values), "frame": train[NUMBERS]}
    model = LinearRegression().fit(given[fitted_on], train["carbon"])
    from_frame = run(model, test[[*NUMBERS, "carbon"]])
    from_array = run(model, test[NUMBERS].to_numpy(), test["carbon"].to_numpy())
    for result in (from_frame, from_array):
        wanted = test[NUMBERS] @ model.coef_ + model.intercept_
        np.testing.assert_allclose(result["baseline_prediction"].squeeze(), wanted)
    np.testing.assert_allclose(from_frame["importance"].values, from_array["importance"].values)


def test_spare_columns_for_a_model_without_names_are_refused(train, test):
    model = LinearRegression().fit(train[NUMBERS].to_numpy(), train["carbon"])
    with pytest.raises(pi.PatchimpError, match=r"fitted on 4 columns and is given 5 .*'farm'"):
        run(model, test[[*NUMBERS, "farm", "carbon"]])


def test_text_and_categories_reach_a_pipeline_with_their_dtypes(train, test):
    farms = pd.CategoricalDtype(range(9, -1, -1), ordered=True)
    train, test = (table.astype({"farm": farms}) for table in (train, test))
    names, seen = ["slope", "geology", "farm", "wet ness"], []

    def note_dtypes(table):
        seen.append(table.dtypes.to_dict())
        return table

    encode = make_column_transformer(
        (OneHotEncoder(), make_column_selector(dtype_exclude="number")), remainder="passthrough"
    )
    model = make_pipeline(FunctionTransformer(note_dtypes), encode, Ridge())
    result = run(model.fit(train[names], train["carbon"]), test)
    assert all(dtypes == seen[0] for dtypes in seen)
    assert_matches_loop(result, test, lambda rows: model.predict(rows[names]), names)


def test_a_pipeline_fitted_on_the_whole_frame_does_not_ask_for_the_target(train, test):
    model = make_pipeline(make_column_transformer((StandardScaler(), NUMBERS)), Ridge())
    result = run(model.fit(train, train["carbon"]), test)
    assert_matches_loop(result, test, model.predict, NUMBERS)


def test_classes_come_from_the_model_through_a_search(train, test):
    steps = make_pipeline(StandardScaler(), LogisticRegression())
    model = GridSearchCV(steps, {"standardscaler__with_std": [True]}, cv=2)
    result = run(model.fit(train[NUMBERS], train["drainage"]), test, "drainage")
    assert result["label"].values.tolist() == ["fair", "good", "poor"]
    assert_matches_loop(result, test, lambda rows: model.predict_proba(rows[NUMBERS]), NUMBERS)


@pytest.mark.parametrize("accelerate", [False, "always"])
def test_a_classifier_of_two_targets(accelerate, train, test):
    train, test = (table.assign(steep=table["slope"] > 1) for table in (train, test))
    targets = ["present", "steep"]
    model = RandomForestClassifier(5, random_state=0).fit(train[NUMBERS], train[targets])

    def predict(rows):
        return np.column_stack([head[:, 1] for head in model.predict_proba(rows[NUMBERS])])

    assert_matches_loop(run(model, test, targets, accelerate=accelerate), test, predict, NUMBERS)


@pytest.mark.parametrize(
    "model",
    [Ridge(), make_pipeline(StandardScaler(), Ridge()), GridSearchCV(Ridge(), {}), LinearGAM()],
)
def test_an_unfitted_model_is_refused(model, test):
    with pytest.raises(pi.PatchimpError, match="has not been fitted"):
        run(model, test)


def test_a_classifier_without_probabilities_is_refused(train, test):
    model = make_pipeline(StandardScaler(), SVC()).fit(train[NUMBERS], train["present"])
    with pytest.raises(pi.PatchimpError, match=r"SVC predicts classes but no.*Calibrated"):
        run(model, test, "present")


def test_nested_jobs_are_set_to_one_on_a_copy(train):
    steps = make_pipeline(StandardScaler(), RandomForestClassifier(2, n_jobs=2))
    model = GridSearchCV(steps, {}, cv=2).fit(train[NUMBERS], train["present"])
    used = adapt(model, None, {}).predictor.best_estimator_[-1]
    assert (used.n_jobs, model.best_estimator_[-1].n_jobs) == (1, 2)
    assert used.estimators_ is model.best_estimator_[-1].estimators_


@pytest.mark.parametrize(
    "model", [KNeighborsRegressor(), GaussianProcessRegressor(DotProduct(), alpha=1)]
)
def test_models_that_keep_their_rows_reveal_in_sample_scoring(model, train, test):
    model.fit(train[NUMBERS], train["carbon"])
    assert run(model, test)["n_in_sample"].item() == 0
    with pytest.warns(pi.PatchimpWarning, match="in-sample"):
        result = run(model, pd.concat([test, train[:25]]))
    assert result["n_in_sample"].item() == 25


@pytest.mark.parametrize(
    "model", [RandomForestClassifier(3), HistGradientBoostingRegressor(max_iter=2), Ridge()]
)
def test_the_digest_survives_reloading_and_shows_refitting(model, train):
    first = make_pipeline(model).fit(train[NUMBERS], train["farm"])
    second = copy.deepcopy(first).fit(train[NUMBERS], train["farm"][::-1])
    reloaded = pickle.loads(cloudpickle.dumps(first))
    own, same, other = (adapt(m, None, {}).weights_digest() for m in (first, reloaded, second))
    assert own == same != other


def test_a_gaussian_process_gets_batches_that_its_kernel_fits(train, test, monkeypatch):
    model = GaussianProcessRegressor(alpha=1).fit(train[NUMBERS], train["carbon"])
    sizes = []

    def predict(self, table):
        sizes.append(len(table))
        return 5 + table["slope"] ** 2 / 2 + table["wet ness"]

    monkeypatch.setattr(GaussianProcessRegressor, "predict", predict)
    run(model, pd.concat([test] * 100))
    assert max(sizes) * len(train) <= 2**20


def test_a_scorer_ranks_as_the_built_in_metric_does(train, test):
    model = LogisticRegression().fit(train[NUMBERS], train["present"])
    own = pi.summary(run(model, test, "present", metric=get_scorer("roc_auc")))
    np.testing.assert_allclose(
        own["importance"], pi.summary(run(model, test, "present"))["importance"], atol=1e-12
    )


def test_pygam(train, test):
    terms, values = s(0, n_splines=6) + l(1) + l(2) + l(3), train[NUMBERS]
    linear = LinearGAM(copy.deepcopy(terms)).fit(values, train["carbon"])
    result = run(linear, test[[*NUMBERS, "carbon"]])
    assert_matches_loop(result, test, lambda rows: linear.predict(rows[NUMBERS]), NUMBERS)
    logistic = LogisticGAM(terms).fit(values, train["present"])
    result = run(pi.Model(logistic, pi.Inputs(NUMBERS, layout="table")), test, "present")
    assert_matches_loop(result, test, lambda rows: logistic.predict_proba(rows[NUMBERS]), NUMBERS)


def test_a_posterior_mean(train, test):
    fit = LogisticRegression().fit(train[NUMBERS], train["present"])
    posterior = np.random.default_rng(0).normal(fit.coef_, 0.02, (50, 4))

    def posterior_mean(table):
        logits = fit.intercept_ + table[NUMBERS].to_numpy() @ posterior.T
        return (1 / (1 + np.exp(-logits))).mean(axis=1)

    result = run(posterior_mean, test[[*NUMBERS, "present"]], "present")
    assert_matches_loop(result, test, posterior_mean, NUMBERS)


def test_predict_kwargs_reach_an_object_that_only_predicts(test):
    class Rule:
        def predict(self, table, *, base):
            return base + table["slope"] ** 2 / 2 + table["wet ness"]

    result = run(pi.Model(Rule(), predict_kwargs={"base": 6}), test[[*NUMBERS, "carbon"]])
    assert_matches_loop(result, test, lambda rows: Rule().predict(rows, base=6), NUMBERS)


@pytest.mark.parametrize("accelerate", [False, "always"])
def test_a_pipeline_that_needs_the_callers_set_config(train, test, accelerate):
    with config_context(transform_output="pandas"):
        by_name = make_column_transformer((StandardScaler(), NUMBERS[:2]), remainder="passthrough")
        model = make_pipeline(StandardScaler(), by_name, LinearRegression())
        model.fit(train[NUMBERS], train["carbon"])
        result = pi.permutation_importance(model, test, target="carbon", accelerate=accelerate)
        assert_matches_loop(result, test, lambda rows: model.predict(rows[NUMBERS]), NUMBERS)


def test_a_forest_on_threads_leaves_the_callers_warnings_alone(train, test):
    model = RandomForestClassifier(30).fit(train[NUMBERS], train["present"])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with warnings.catch_warnings(record=True) as shown, dask.config.set(num_workers=4):
            filters = list(warnings.filters)
            rows = pd.concat([test] * 100, ignore_index=True)
            pi.permutation_importance(model, rows, target="present", accelerate=False)
            assert warnings.filters == filters
    finally:
        sys.setswitchinterval(interval)
    assert not shown
