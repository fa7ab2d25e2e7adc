"""Where the chance in a fit comes from, and how one seed comes to decide it."""

import random
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from patchimp._methods.method import MOST_DRAWS
from patchimp._models.adapters.composite import Estimator, kind_of, library_of
from patchimp._models.adapters.estimator import LIBRARIES

# These have a `random_state`, but use it only for some values of one other parameter.
_WITH_A_SOLVER = ("Ridge", "RidgeClassifier", "LogisticRegression", "LogisticRegressionCV")
_RANDOM_SOLVERS = ("sag", "saga", "liblinear")
_COORDINATE_DESCENTS = ("Lasso", "LassoCV", "ElasticNet", "ElasticNetCV")
_GAUSSIAN_PROCESSES = ("GaussianProcessRegressor", "GaussianProcessClassifier")
_XGBOOST_SHARES = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")

_SHARED_GENERATORS = threading.RLock()


def members_of(holder: object) -> Iterator[Estimator]:
    """Yield an unfitted estimator, those inside it or in its grid, and its shuffling splitters.

    ``holder`` may also be a list or a mapping of such things.
    """
    if isinstance(holder, Mapping):
        yield from members_of(list(holder.values()))
    elif isinstance(holder, list | tuple):
        for element in holder:
            yield from members_of(element)
    elif hasattr(holder, "get_params") and not isinstance(holder, type):
        yield holder
        yield from members_of(_parameters(holder))
    elif hasattr(holder, "get_n_splits") and getattr(holder, "shuffle", True):
        yield holder


def reseed(estimator: Estimator, seed: int) -> None:
    """Set every seed in an unfitted estimator, however its library spells it."""
    count_by_class = Counter[type]()
    for member in list(members_of(estimator)):
        # The members of an ensemble may differ only in their seeds, and must go on differing.
        member_seed = seed + MOST_DRAWS * count_by_class[type(member)]
        count_by_class[type(member)] += 1

        parameters = _parameters(member)
        changes: dict[str, object] = {}
        for name, value in parameters.items():
            if _is_seed(name) and not isinstance(value, bool):
                changes[name] = member_seed
            elif name in ("param_grid", "param_distributions"):
                changes[name] = _reseeded_grid(value, member_seed)
        if library_of(member) == "catboost" and not changes:
            changes["random_seed"] = member_seed  # it lists only the parameters that were given
        if changes:
            member.set_params(**changes)
        elif hasattr(member, "random_state"):  # as a splitter has
            member.random_state = member_seed


def _reseeded_grid(grid: Any, seed: int) -> Any:
    """Return a search's grid, or its list of grids, with other values for any seed that it sets."""
    if not isinstance(grid, Mapping):
        return [_reseeded_grid(one_grid, seed) for one_grid in grid]
    reseeded = dict(grid)
    for name, choices in grid.items():
        if _is_seed(name) and hasattr(choices, "__len__"):
            reseeded[name] = [seed + MOST_DRAWS * number for number in range(len(choices))]
    return reseeded


def _is_seed(parameter: str) -> bool:
    """Tell whether a name, such as ``bagging_seed`` or ``forest__random_state``, is a seed's."""
    return parameter == "seed" or parameter.endswith(("_seed", "random_state"))


def _parameters(member: Estimator) -> dict[str, Any]:
    """Return an estimator's own parameters. A splitter has none."""
    return member.get_params(deep=False) if hasattr(member, "get_params") else {}


def is_free_of_chance(member: Estimator) -> bool:
    """Tell whether an estimator is known to draw no random number, leaving aside those in it."""
    sklearn_class, parameters = kind_of(member), _parameters(member)
    if not _is_known_code(member) or "param_grid" in parameters:  # a grid may set any solver
        return False
    if sklearn_class in _WITH_A_SOLVER:
        return member.solver not in _RANDOM_SOLVERS
    if sklearn_class in _COORDINATE_DESCENTS:
        return member.selection == "cyclic"
    if sklearn_class in _GAUSSIAN_PROCESSES:
        return member.n_restarts_optimizer == 0
    if type(member).__name__ in ("XGBRegressor", "XGBClassifier"):
        samples_nothing = all(parameters[fraction] in (None, 1) for fraction in _XGBOOST_SHARES)
        has_other_options = bool(getattr(member, "kwargs", None))
        return samples_nothing and member.booster in (None, "gbtree") and not has_other_options
    return bool(sklearn_class) and not hasattr(member, "random_state")


def may_share_threads(member: Estimator) -> bool:
    """Tell whether an estimator is known to leave alone the generators that threads share."""
    uses_libsvm = type(member).__module__.startswith("sklearn.svm")
    uses_liblinear = getattr(member, "solver", "") == "liblinear"
    return _is_known_code(member) and not uses_libsvm and not uses_liblinear


def _is_known_code(member: Estimator) -> bool:
    """Tell whether an estimator is of a known library, and was given no function to call."""
    for value in _parameters(member).values():
        is_function = callable(value) and not isinstance(value, type | np.ufunc)
        if is_function and library_of(value) not in LIBRARIES:
            return False
    return library_of(member) in LIBRARIES


@contextmanager
def shared_generators_seeded(seed: int) -> Iterator[None]:
    """Keep other fits waiting, and seed the generators of Python, NumPy and PyTorch for a while.

    A fit that seeds nothing then repeats too. Afterwards the user's own numbers go on as before.
    """
    with _SHARED_GENERATORS, ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield
