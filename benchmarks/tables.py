"""Time table models beside scikit-learn's ``permutation_importance``.

    python -m benchmarks.tables [CASE ...] [--scale 0.1]

Both tools make five draws. Times are whole calls, so a tree model pays for importing Numba and
loading its cached kernel. The difference is the largest in any importance when both use the same
shuffles.
"""

import numpy as np
import pandas as pd
from joblib import parallel_config
from joblib.externals.loky import get_reusable_executor
from sklearn import ensemble, linear_model
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.inspection import permutation_importance
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import patchimp as pi
from benchmarks.timing import (
    CORES,
    MANY_CORES,
    RACE_COLUMNS,
    Race,
    import_everything,
    run_cases,
    timed,
)

DRAWS = 5
TRAINING_ROWS = 3000
SCORING = {"rmse": "neg_root_mean_squared_error", "auc": "roc_auc", "log_loss": "neg_log_loss"}


def sample(rows, features, metric, seed):
    """Ten covariates matter, less and less; the rest are noise."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, features))
    signal = values[:, :10] @ np.linspace(2, 0.2, 10)[:features]
    signal += np.sin(3 * values[:, 0]) * values[:, 1] + rng.normal(size=rows)
    cuts = {"auc": [0], "log_loss": [-3, 0, 3]}
    return values, np.digitize(signal, cuts[metric]) if metric in cuts else signal


def shuffles(rows):
    """The donors that scikit-learn uses with ``random_state=0``."""
    shuffler = np.random.RandomState(np.random.RandomState(0).randint(2**31))
    index, donors = np.arange(rows), [np.arange(rows)]
    for _ in range(DRAWS):
        shuffler.shuffle(index)
        donors.append(donors[-1][index])
    return np.array(donors[1:])


def race(case, model, rows, features, metric, scale, least, jobs=CORES, repeats=1):
    values, target = sample(max(round(rows * scale), 200), features, metric, seed=1)
    model.fit(*sample(TRAINING_ROWS, features, metric, seed=0))
    if getattr(model, "n_jobs", None):
        model.set_params(n_jobs=1)  # the peer's own jobs fill every core

    def ours(**options):
        return pi.permutation_importance(
            model, values, target=target, metric=metric, draws=DRAWS, **options
        )

    def peer(rows=slice(None), draws=DRAWS):
        options = {"n_repeats": draws, "n_jobs": jobs, "random_state": 0}
        return permutation_importance(
            model, values[rows], target[rows], scoring=SCORING[metric], **options
        )

    import_everything()
    seconds, result = timed(ours, repeats)
    peer(slice(200), draws=1)  # starting its worker processes is not held against it
    peer_seconds, theirs = timed(peer, repeats)
    get_reusable_executor(reuse=True).shutdown()  # or this process waits for its idle workers
    same_donors = ours(donors=shuffles(len(values)))["importance"].sel(metric=metric)
    difference = np.abs(same_donors.values[0] - theirs.importances).max()
    case = f"{case}, {features} features, {len(values):,} points"
    name, route = f"scikit-learn, n_jobs={jobs}", result["route"].item()
    return Race(case, name, peer_seconds, seconds, least, route, difference, tolerance=1e-5)


def random_forest():
    return ensemble.RandomForestRegressor(200, max_features=1 / 3, n_jobs=2, random_state=0)


def forest_wide(scale):
    case = "random forest, 200 trees"
    return race(case, random_forest(), 1000, 173, "rmse", scale, least=20)


def forest_long(scale):
    case = "random forest, 200 trees"
    return race(case, random_forest(), 5000, 20, "rmse", scale, least=4)


def boosted(name, model, scale):
    case = f"{name}, 300 trees"
    return race(case, model, 5000, 100, "rmse", scale, least=1.5)


def xgboost(scale):
    from xgboost import XGBRegressor

    return boosted("XGBoost", XGBRegressor(n_estimators=300, learning_rate=0.05, n_jobs=2), scale)


def lightgbm(scale):
    from lightgbm import LGBMRegressor

    return boosted("LightGBM", LGBMRegressor(n_estimators=300, verbose=-1, n_jobs=2), scale)


def histogram_boosting(scale):
    model = ensemble.HistGradientBoostingRegressor(max_iter=300)
    return boosted("histogram boosting", model, scale)


def logistic_large(scale):
    case = "logistic regression"
    return race(case, linear_model.LogisticRegression(), 100_000, 20, "auc", scale, 2, repeats=2)


def logistic_small(scale):
    case = "logistic regression"
    return race(
        case, linear_model.LogisticRegression(), 200, 2, "auc", scale, 0.5, jobs=1, repeats=5
    )


def extra_trees(scale):
    model = ensemble.ExtraTreesClassifier(100, min_samples_leaf=3, random_state=0)
    case = "untuned: extra trees, 100 trees, 4 classes"
    return race(case, model, 2500, 40, "log_loss", scale, least=1)


def gradient_boosting(scale):
    model = ensemble.GradientBoostingClassifier(
        n_estimators=150, max_features="sqrt", random_state=0
    )
    case = "untuned: classic boosting, 150 trees, 2 classes"
    return race(case, model, 8000, 60, "auc", scale, least=1)


def perceptron(scale):
    model = make_pipeline(
        StandardScaler(),
        MLPRegressor(hidden_layer_sizes=(128, 64), early_stopping=True, random_state=0),
    )
    case = "scaler and perceptron"
    return race(case, model, 20_000, 30, "rmse", scale, least=1)


def support_vectors(scale):
    return race("support vectors", SVR(), 1000, 32, "rmse", scale, least=1)


def components(scale):
    model = make_pipeline(PCA(), small_forest())
    return race("principal components and a forest", model, 5000, 32, "rmse", scale, least=1)


def wrapped(name, model, scale, least=6):
    return race(name, model, 3000, 60, "rmse", scale, least)


def small_forest():
    return ensemble.RandomForestRegressor(100, max_features=1 / 3, random_state=0)


def transformed_target(scale):
    model = TransformedTargetRegressor(small_forest(), func=np.arcsinh, inverse_func=np.sinh)
    return wrapped("a forest with a transformed target, 100 trees", model, scale)


def bagged(scale):
    model = ensemble.BaggingRegressor(n_estimators=60, max_features=0.5, random_state=0)
    return wrapped("bagging, 60 trees", model, scale)


def voting(scale):
    members = [("forest", small_forest()), ("boosting", ensemble.HistGradientBoostingRegressor())]
    return wrapped("voting, 200 trees", ensemble.VotingRegressor(members), scale)


def catboost(scale):
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(1000, verbose=0, allow_writing_files=False)
    return race("CatBoost, 1,000 trees", model, 10_000, 60, "rmse", scale, least=2)


def quantile_forest(scale):
    from quantile_forest import RandomForestQuantileRegressor

    model = RandomForestQuantileRegressor(100, max_features=1 / 3, random_state=0)
    with parallel_config(max_nbytes=None):  # its trees cannot be loaded read-only
        return wrapped("quantile forest, 100 trees", model, scale, least=2)


def formula(scale):
    """It holds the GIL, so it runs under a `Client`, whose start is timed too."""
    import statsmodels.formula.api as smf
    from dask.distributed import Client

    names = [f"v{number}" for number in range(17)]
    values, target = sample(round(150_000 * scale), len(names), "rmse", seed=1)
    table = pd.DataFrame(values, columns=names)
    terms = " + ".join(f"bs({name}, df=5, lower_bound=-9, upper_bound=9)" for name in names)
    trained = table[:TRAINING_ROWS] + 1e-3  # so that they are not the scored rows
    model = smf.glm(f"t ~ {terms}", trained.assign(t=target[:TRAINING_ROWS])).fit()

    def rmse(rows):
        return np.sqrt(np.mean(np.square(model.predict(rows) - target)))

    def loop(donors):
        baseline = rmse(table)
        rises = []
        for name in names:
            for donors_of_draw in donors:
                swapped = table.assign(**{name: table[name].to_numpy()[donors_of_draw]})
                rises.append(rmse(swapped) - baseline)
        return rises

    def under_a_client():
        with Client(n_workers=CORES, threads_per_worker=1, dashboard_address=None):
            return pi.importance(model, table, target=target)

    import_everything()
    seconds, result = timed(under_a_client)
    peer_seconds, theirs = timed(lambda: loop(result["donor"].values[0]))
    difference = np.abs(result["importance"].sel(metric="rmse").values.ravel() - theirs).max()
    case = f"a GLM with splines in a formula, 17 features, {len(table):,} points"
    route, least = result["route"].item(), 4 if MANY_CORES else 1.5
    return Race(case, "a loop", peer_seconds, seconds, least, route, difference, tolerance=1e-5)


CASES = [
    forest_wide,
    forest_long,
    xgboost,
    lightgbm,
    histogram_boosting,
    logistic_large,
    logistic_small,
    extra_trees,
    gradient_boosting,
    perceptron,
    transformed_target,
    bagged,
    voting,
    catboost,
    quantile_forest,
    support_vectors,
    components,
    formula,
]

if __name__ == "__main__":
    run_cases(__doc__, CASES, RACE_COLUMNS)
