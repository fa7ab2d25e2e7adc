"""Time table models beside scikit-learn's ``permutation_importance``.

    python -m benchmarks.tables [CASE ...] [--scale 0.1]

Both tools make five draws. Times are whole calls, so the first tree model in a process pays for
importing Numba. The difference is the largest in any importance when both use the same shuffles.
"""

import argparse

import numpy as np
from sklearn import ensemble, linear_model
from sklearn.inspection import permutation_importance
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import patchimp as pi
from benchmarks.timing import print_header, print_row, timed

DRAWS = 5
TRAINING_ROWS = 3000
SCORING = {"rmse": "neg_root_mean_squared_error", "auc": "roc_auc", "log_loss": "neg_log_loss"}

scale = 1.0  # of the rows and the trees


def scaled(count, least=10):
    return max(least, round(count * scale))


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


def race(case, model, rows, features, metric, must, aim, jobs=2, repeats=1):
    values, target = sample(scaled(rows, 200), features, metric, seed=1)
    model.fit(*sample(scaled(TRAINING_ROWS, 500), features, metric, seed=0))
    if getattr(model, "n_jobs", None):
        model.set_params(n_jobs=1)  # the peer's own two jobs fill both cores

    def ours(**options):
        return pi.permutation_importance(
            model, values, target=target, metric=metric, draws=DRAWS, **options
        )

    def peer(rows=slice(None), draws=DRAWS):
        options = {"n_repeats": draws, "n_jobs": jobs, "random_state": 0}
        return permutation_importance(
            model, values[rows], target[rows], scoring=SCORING[metric], **options
        )

    seconds, result = timed(ours, repeats)
    peer(slice(200), draws=1)  # starting its worker processes is not held against it
    peer_seconds, theirs = timed(peer, repeats)
    same_donors = ours(donors=shuffles(len(values)))["importance"].sel(metric=metric)
    difference = np.abs(same_donors.values[0] - theirs.importances).max()
    return {
        "case": case,
        "peer": f"scikit-learn, n_jobs={jobs}",
        "peer_seconds": peer_seconds,
        "seconds": seconds,
        "route": result["route"].item(),
        "agreement": float(difference),
        "must": must,
        "aim": aim,
    }


def random_forest():
    return ensemble.RandomForestRegressor(scaled(200), max_features=1 / 3, n_jobs=2, random_state=0)


def forest_wide():
    case = "random forest, 200 trees, 173 features, 1,000 points"
    return race(case, random_forest(), 1000, 173, "rmse", must=20, aim=40)


def forest_long():
    case = "random forest, 200 trees, 20 features, 5,000 points"
    return race(case, random_forest(), 5000, 20, "rmse", must=4, aim=8)


def boosted(name, model):
    case = f"{name}, 300 trees, 100 features, 5,000 points"
    return race(case, model, 5000, 100, "rmse", must=1.5, aim=5)


def xgboost():
    from xgboost import XGBRegressor

    return boosted("XGBoost", XGBRegressor(n_estimators=scaled(300), learning_rate=0.05, n_jobs=2))


def lightgbm():
    from lightgbm import LGBMRegressor

    return boosted("LightGBM", LGBMRegressor(n_estimators=scaled(300), verbose=-1, n_jobs=2))


def histogram_boosting():
    model = ensemble.HistGradientBoostingRegressor(max_iter=scaled(300))
    return boosted("histogram boosting", model)


def logistic_large():
    case = "logistic regression, 100,000 rows by 20"
    return race(case, linear_model.LogisticRegression(), 100_000, 20, "auc", 2, 4, repeats=2)


def logistic_small():
    case = "logistic regression, 200 rows by 2"
    return race(case, linear_model.LogisticRegression(), 200, 2, "auc", 0.5, 2, jobs=1, repeats=5)


def extra_trees():
    model = ensemble.ExtraTreesClassifier(scaled(100), min_samples_leaf=3, random_state=0)
    case = "extra trees, 100 trees, 4 classes, 40 features, 2,500 points (not tuned on)"
    return race(case, model, 2500, 40, "log_loss", must=1, aim=1)


def gradient_boosting():
    model = ensemble.GradientBoostingClassifier(
        n_estimators=scaled(150), max_features="sqrt", random_state=0
    )
    case = "classic boosting, 150 trees, 2 classes, 60 features, 8,000 points (not tuned on)"
    return race(case, model, 8000, 60, "auc", must=1, aim=1)


def perceptron():
    model = make_pipeline(
        StandardScaler(),
        MLPRegressor(hidden_layer_sizes=(128, 64), early_stopping=True, random_state=0),
    )
    case = "scaler and perceptron, 30 features, 20,000 points"
    return race(case, model, 20_000, 30, "rmse", must=1, aim=1)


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
]


def main():
    global scale
    cases = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--scale", type=float, default=1, help="share of the rows and the trees")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    scale = arguments.scale
    print_header(
        "case",
        "peer",
        "peer (s)",
        "patchimp (s)",
        "route",
        "ratio",
        "must",
        "aim",
        "largest difference",
    )
    for name in arguments.cases or cases:
        row = cases[name]()
        ratio = row["peer_seconds"] / row["seconds"]
        times = f"{row['peer_seconds']:.3g}", f"{row['seconds']:.3g}"
        goals = f"{ratio:.1f}x", f"{row['must']}x", f"{row['aim']}x"
        print_row(row["case"], row["peer"], *times, row["route"], *goals, f"{row['agreement']:.0e}")


if __name__ == "__main__":
    main()
