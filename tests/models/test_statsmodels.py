"""statsmodels' results, against a naive loop over their own ``predict``."""

import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from statsmodels.gam.api import BSplines, GLMGam
from statsmodels.genmod.families import Binomial, Poisson
from statsmodels.miscmodels.ordinal_model import OrderedModel

import patchimp as pi
from patchimp._models.adapters import adapt
from tests.models.tables import NUMBERS, assert_matches_loop

pytestmark = pytest.mark.slow


def run(model, data, target="carbon", **options):
    return pi.permutation_importance(model, data, target=target, draws=2, **options)


@pytest.fixture(params=["patsy", "formulaic"])
def engine(request, monkeypatch):
    if hasattr(statsmodels.formula, "options"):
        monkeypatch.setattr(statsmodels.formula.options, "formula_engine", request.param)
    elif request.param == "formulaic":
        pytest.skip("formulaic needs statsmodels 0.15")
    return request.param


def test_the_features_of_a_formula_are_its_columns(engine, train, test):
    quoted = {"patsy": ("Q('C/N')", "Q('wet ness')"), "formulaic": ("`C/N`", "I(`wet ness`)")}
    ratio, wetness = quoted[engine]
    terms = f"I(slope ** 2) + C(geology) + bs({ratio}, df=4) + {wetness} + center(noise):slope"
    fit = smf.ols(f"carbon ~ {terms}", train).fit()

    def predict(rows):  # knots and centres are those of the training rows
        spec = getattr(fit.model.data, "model_spec", None)
        return (
            spec.get_model_matrix(rows) @ fit.params if engine == "formulaic" else fit.predict(rows)
        )

    assert_matches_loop(run(fit, test), test, predict, [*NUMBERS, "geology"])


@pytest.mark.parametrize(
    ("response", "target", "fitted_class"),
    [
        ("present", "present", False),
        ("answer", "answer", "no"),
        ("ordered", "ordered", "yes"),
        ("C(flag)", "flag", 0),
        ("flag", "present", True),
    ],
)
def test_a_binomial_response_of_two_levels(engine, response, target, fitted_class, train, test):
    for table in (train, test):
        table["flag"] = table["present"] * 1
        table["answer"] = np.where(table["present"], "yes", "no")
        table["ordered"] = pd.Categorical(table["answer"], ["yes", "no"])
    fit = smf.glm(f"{response} ~ slope + geology", train, family=Binomial()).fit()
    result = run(fit, test, target)
    assert result["baseline"].sel(metric="auc").item() > 0.75
    assert pi.summary(result)["importance"].min() > 0


def test_a_glm_finds_the_one_covariate_that_matters():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(1, 10, (400, 2)), columns=["x1", "x2"])
    table["y"] = rng.binomial(1, 1 / (1 + np.exp(3 - 0.6 * table["x1"])))
    fit = smf.glm("y ~ x1 + x2", table[:200], family=Binomial()).fit()
    result = pi.permutation_importance(fit, table[200:], target="y", draws=10)
    drops = pi.summary(result)["importance"]
    assert drops["x1"] == pytest.approx(0.3, abs=0.06)
    assert drops["x2"] == pytest.approx(0, abs=0.02)
    assert len(result["importance"].sel(metric="auc").to_dataframe()) == 2 * 10


def test_ecuador_landslides_over_five_spatial_folds(real_data):
    table = pd.read_csv(real_data / "ecuador_landslides" / "lsl.csv")
    blocks = table.groupby([table["x"] // 500, table["y"] // 500]).ngroup()
    table["fold"] = np.random.default_rng(0).permutation(blocks.max() + 1)[blocks] % 5
    formula = "lslpts ~ slope + cplan + cprof + elev + log10_carea"
    models = [
        pi.Model(
            smf.glm(formula, table[table["fold"] != k], family=Binomial()).fit(), rows={"fold": k}
        )
        for k in range(5)
    ]
    result = pi.importance(models, pi.from_table(table, target="lslpts", x="x", y="y"))
    ranked = pi.summary(result)
    assert ranked["baseline"].iloc[0] == pytest.approx(0.8, abs=0.05)
    assert set(ranked.index[:3]) == {"cplan", "slope", "log10_carea"}
    assert result["n_points"].sum() == 350
    assert (result["n_in_sample"] == 0).all()


def test_the_constant_is_no_feature(train, test):
    fit = sm.Logit(train["present"], sm.add_constant(train[NUMBERS], prepend=False)).fit(disp=0)

    def predict(rows):
        return fit.predict(rows[NUMBERS].assign(const=1))

    assert_matches_loop(run(fit, test, "present"), test, predict, NUMBERS)


def test_arrays_with_or_without_their_constant(train, test):
    fit = sm.OLS(train["carbon"].to_numpy(), sm.add_constant(train[NUMBERS].to_numpy())).fit()
    values = test[NUMBERS].to_numpy()
    for given in (values, sm.add_constant(values)):
        result = run(fit, given, test["carbon"].to_numpy())
        wanted = fit.predict(sm.add_constant(values))
        np.testing.assert_allclose(result["baseline_prediction"].squeeze(), wanted)
    with pytest.raises(pi.PatchimpError, match="fitted on 4 columns and is given 5"):
        run(fit, test[[*NUMBERS, "farm", "carbon"]])


def test_multinomial_and_ordinal_columns_keep_their_labels(train, test):
    levels = ["poor", "fair", "good"]
    response = train["drainage"].astype(pd.CategoricalDtype(levels, ordered=True))
    multinomial = sm.MNLogit(response, sm.add_constant(train[NUMBERS])).fit(disp=0)
    ordinal = OrderedModel(response, train[NUMBERS]).fit(disp=0, method="bfgs")
    for fit, table in [(multinomial, sm.add_constant(test[NUMBERS])), (ordinal, test[NUMBERS])]:
        found = run(fit, test, "drainage")["baseline_prediction"].sel(label=levels)
        np.testing.assert_allclose(found.squeeze(), fit.predict(table))


def test_a_multinomial_formula_on_class_codes(train, test):
    codes = {"poor": 30, "fair": 5, "good": 100}
    train, test = (table.assign(code=table["drainage"].map(codes)) for table in (train, test))
    fit = smf.mnlogit("code ~ slope + geology", train).fit(disp=0)
    assert_matches_loop(run(fit, test, "code"), test, fit.predict, ["slope", "geology"])


@pytest.mark.parametrize("kind", ["formula", "frames", "smooth only"])
def test_a_gam_gets_its_smooth_columns(kind, train, test):
    smooth, linear = (
        ["slope", "C/N"],
        {"formula": ["geology"], "frames": ["wet ness"]}.get(kind, []),
    )
    splines = BSplines(
        train[smooth], df=[5, 5], degree=[3, 3], include_intercept=not linear and [True, False]
    )
    if kind == "formula":
        model = GLMGam.from_formula("carbon ~ geology", train, smoother=splines)
    else:
        exog = sm.add_constant(train[linear]) if linear else None
        model = GLMGam(train["carbon"], exog, smoother=splines)
    fit = model.fit()

    def predict(rows):
        exog = {"formula": rows, "frames": sm.add_constant(rows[["wet ness"]])}.get(kind)
        return fit.predict(exog, exog_smooth=rows[smooth])

    result = run(fit, test)
    assert_matches_loop(result, test, predict, linear + smooth)
    assert result["n_in_sample"].item() == 0


def test_a_mixed_model_predicts_with_its_fixed_effects(train, test):
    fit = smf.mixedlm("carbon ~ slope + geology", train, groups="farm").fit()
    assert_matches_loop(run(fit, test), test, fit.predict, ["slope", "geology"])


def test_an_exposure_is_found_in_its_column(train, test):
    for table in (train, test):
        table["area"] = 1 + table["farm"]
        table["count"] = np.round(table["area"] * table["carbon"])
    fit = smf.glm("count ~ slope", train, family=Poisson(), exposure=train["area"]).fit()

    def predict(rows):
        return fit.predict(rows, exposure=rows["area"])

    assert_matches_loop(run(fit, test, "count"), test, predict, ["slope", "area"])

    fit = smf.glm("count ~ slope", train, family=Poisson(), offset=np.log(train["area"])).fit()
    with pytest.raises(pi.PatchimpError, match="each row's offset"):
        run(fit, test, "count")
    named = pi.Model(fit, predict_kwargs={"offset": "log_area"})
    result = run(named, test.assign(log_area=np.log(test["area"])), "count")
    wanted = fit.predict(test, offset=np.log(test["area"]))
    np.testing.assert_allclose(result["baseline_prediction"].squeeze(), wanted)


def test_a_zero_inflated_model_gets_the_predictors_of_its_zeros(train, test):
    for table in (train, test):
        table["count"] = np.round(table["carbon"]) * table["present"]

    def constant_and(column, table):
        return sm.add_constant(table[[column]])

    fit = sm.ZeroInflatedPoisson(
        train["count"], constant_and("slope", train), constant_and("wet ness", train)
    ).fit(disp=0, maxiter=100)

    def predict(rows):
        return fit.predict(constant_and("slope", rows), exog_infl=constant_and("wet ness", rows))

    assert_matches_loop(run(fit, test, "count"), test, predict, ["slope", "wet ness"])


def test_results_stripped_of_their_data_are_refused(train, test):
    fit = smf.glm("present ~ slope", train, family=Binomial()).fit()
    fit.remove_data()
    with pytest.raises(pi.PatchimpError, match="keeps no predictors"):
        run(fit, test, "present")


def test_a_row_with_a_missing_value_is_named_not_dropped(engine, train, test):
    fit = smf.ols("carbon ~ slope + geology", train).fit()
    test.loc[70, "geology"] = None
    with pytest.raises(pi.PatchimpError, match=r"non-finite.* at points 70\b"):
        run(fit, test)


def test_scoring_the_fitted_rows_is_flagged(train, test):
    train.loc[:9, "slope"] = np.nan  # dropped by the formula
    fit = smf.ols("np.log(carbon) ~ slope + geology", train).fit()
    with pytest.warns(pi.PatchimpWarning, match="in-sample"):
        result = run(pi.Model(fit, transform="log"), pd.concat([test, train[10:40]]))
    assert result["n_in_sample"].item() == 30


def test_a_formula_travels_with_the_functions_that_it_calls(train):
    def halved(values):
        return values / 2

    fit = smf.ols("carbon ~ np.sqrt(halved(slope)) + bs(noise, df=4) + C(farm)", train).fit()
    adapter = adapt(fit, None, {})
    reloaded = pickle.loads(cloudpickle.dumps(adapter))
    np.testing.assert_allclose(reloaded(train), fit.fittedvalues)
    assert reloaded.weights_digest() == adapter.weights_digest()


def test_an_unfitted_model_is_refused(train, test):
    with pytest.raises(pi.PatchimpError, match="OLS has not been fitted"):
        run(smf.ols("carbon ~ slope", train), test)
