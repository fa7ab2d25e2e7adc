"""Propose groups of features from the correlation between them."""

from __future__ import annotations

from numbers import Real

import numpy as np
import pandas as pd

from patchimp._core.columns import default_targets
from patchimp._core.errors import PatchimpError
from patchimp._core.rows import Rows, select_rows
from patchimp._inputs.inputs import Inputs
from patchimp._store.data import Data, as_store

_ENOUGH_ROWS = 20_000
_NAMES_SHOWN = 4


def propose_groups(
    data: Data,
    *,
    threshold: float = 0.7,
    rows: Rows | None = None,
    target: str | list[str] | None = None,
) -> dict[str, list[str]]:
    """Propose groups of closely correlated features, to pass as ``groups`` to `importance`.

    The correlation is Spearman's, between centre cells or between a table's numeric columns, on
    at most 20,000 rows. Clustering is by complete linkage. Categoricals are left as they are.

    Parameters
    ----------
    data
        A store or its path, a DataFrame or an array.
    threshold
        Every pair in a group has at least this absolute correlation.
    rows
        The rows to look at; by default all.
    target
        Columns of a table to leave out; by default the store's target.

    Examples
    --------
    >>> import pandas as pd, patchimp as pi
    >>> pi.propose_groups(pd.DataFrame({"a": [1, 2, 3, 4], "b": [9, 7, 4, 0], "c": [1, 4, 3, 2]}))
    {'a + b': ['a', 'b']}
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    if not isinstance(threshold, Real) or not 0 < threshold <= 1:
        raise PatchimpError(f"`threshold` is a correlation above 0 and up to 1, not {threshold!r}.")
    store = as_store(data)
    targets = default_targets(store) if target is None else list(np.atleast_1d(target))
    windows = [1] if "patches" in store else None  # just the centre cells
    inputs = Inputs(windows, layout="table").bind(store, targets)
    shuffled_rows = np.random.default_rng(0).permutation(np.flatnonzero(select_rows(store, rows)))
    (centres,) = inputs.read(store, np.sort(shuffled_rows[:_ENOUGH_ROWS]))
    table = pd.DataFrame(centres).select_dtypes("number")
    numeric_features = [name for name in table.columns if inputs.feature_of[name] == name]
    if len(numeric_features) < 2:
        return {}

    absolute_correlations = (
        table[numeric_features].rank().corr().abs().fillna(0).clip(upper=1).to_numpy()
    )
    tree = linkage(squareform(1 - absolute_correlations, checks=False), method="complete")
    group_numbers = fcluster(tree, 1 - threshold + 1e-12, criterion="distance")
    groups = [
        list(members)
        for _, members in pd.Series(numeric_features).groupby(group_numbers, sort=False)
    ]
    return {_group_name(members): members for members in groups if len(members) > 1}


def _group_name(members: list[str]) -> str:
    """Name a group after its first few members."""
    if len(members) <= _NAMES_SHOWN:
        return " + ".join(members)
    named, unnamed = members[: _NAMES_SHOWN - 1], members[_NAMES_SHOWN - 1 :]
    return " + ".join([*named, f"{len(unnamed)} more"])
