"""The kind of result that drops features round by round, and selects the best number of them."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.kind import Facet, Importances, Kind
from patchimp._report.layout import Layout, loaded
from patchimp._report.points import holds_all_points

# These are by model only if the result has families, and then each model holds its family's.
_FAMILY_VARIABLES = ("last_size", "selected", "selected_size", "selected_skill", "skill")
_LAYOUT = Layout(
    needed=(*_FAMILY_VARIABLES, "fold_last_size", "fold_skill", "greater_is_better", "size"),
    variables_by_dimension={
        "metric": ("selected_skill", "skill", "fold_skill"),
        "model": ("fold_last_size", "fold_skill"),
        "feature": ("last_size", "selected", "fold_last_size"),
    },
    by_model_and_point=("size_prediction", "baseline_prediction"),
)


class SelectionKind(Kind):
    """A feature's importance is the number of rounds that it survived."""

    name = "selection"
    compared_columns = ("selected", "selected_skill")
    figures = ("sizes", "bar")

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return a `Selection` result with its usual dimensions, or refuse a part of one.

        ``size`` is the number of features kept. ``last_size`` gains points only if `where` masked
        it.
        """
        _LAYOUT.check(result)
        is_masked = "point" in result.variables["last_size"].dims
        if is_masked or "size" not in result.dims:
            raise _no_partial_ranking()
        return loaded(
            _LAYOUT.restored(result), [*_FAMILY_VARIABLES, "fold_last_size", "fold_skill"]
        )

    def metric_across_transforms(self, metric: str) -> str:
        """Return the metric in the target's units, in which all transforms compare."""
        return metric.removesuffix("_transform")

    def uses_target(self, result: xr.Dataset) -> bool:
        return True

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Return the rounds of elimination that each feature survived, and what was selected.

        A size is a number of features kept, and a feature's last size is the smallest that held it.
        Every model carries a copy of its family's variables, so the first model's is read.
        """
        if facet.groups is not None or not holds_all_points(facet.result):
            raise _no_partial_ranking()
        of_family = {
            name: facet.result.variables[name].isel(model=0, missing_dims="ignore")
            for name in _FAMILY_VARIABLES
        }
        result = facet.result.assign(of_family)
        if not np.isin(result["last_size"], result["size"]).all():  # some sizes were cut away
            raise _no_partial_ranking()
        fold_last_size = result.variables["fold_last_size"].transpose("model", "feature").values
        columns = {
            "importance": _rounds_survived(result, result["last_size"].values),
            "selected": result["selected"].values,
            "last_size": result["last_size"].values,
            "n_folds_selected": (fold_last_size <= result["selected_size"].item()).sum(axis=0),
            "selected_skill": result["selected_skill"].item(),
            "baseline": result["skill"].values[0],
        }
        rounds_in_folds = _rounds_survived(result, fold_last_size)[..., None]
        result = result.drop_vars("draw", errors="ignore").assign(
            importance=(("model", "feature", "draw"), rounds_in_folds),
            baseline=result.variables["fold_skill"].isel(size=0),
        )
        return [Importances(result, columns)]

    def deletions(
        self,
        results: Sequence[xr.Dataset],
        masks_of_groups: Sequence[np.ndarray],
        clusters: Within,
        combine: str,
    ) -> Deletions:
        raise PatchimpError(
            "A selection has no interval. Leave out `ci`, and read how many folds kept each "
            "feature in `n_folds_selected`."
        )

    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        return "Rounds of elimination survived"


def _rounds_survived(result: xr.Dataset, last_sizes: np.ndarray) -> np.ndarray:
    """Count the rounds of elimination that features survived, as floats.

    ``last_sizes`` has, for each, the smallest number of features among which it was kept.
    """
    return (result["size"].values > last_sizes[..., None]).sum(axis=-1).astype(float)


def _no_partial_ranking() -> PatchimpError:
    """Return the error for a selection that was narrowed to some of its points or sizes."""
    return PatchimpError(
        "A selection is made from all its points and sizes at once, so it has no ranking for a "
        "part of them. Pass the whole result without `by`, or run it on just those rows."
    )
