"""The kind of any result that ranks its features by one of its own variables."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._report.contents import names
from patchimp._report.ensembles import sample_sd, weighted_mean
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.kind import Columns, Facet, Importances, Kind
from patchimp._report.layout import Layout, loaded
from patchimp._report.points import holds_all_points


class PlainKind(Kind):
    """The variable that ``ranked_by`` names has a value for each model and feature.

    It may also be by draw, target or class. Nothing says how the points make it up, so it has no
    interval, and no value for a part of the points.
    """

    name = "plain"

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return the result with its usual dimensions, and its ranking variable as the metric."""
        ranked_by = result.attrs.get("ranked_by", "importance")
        variables_by_dimension = {
            "model": (ranked_by,),
            "feature": (ranked_by,),
            "draw": ("donor",),
        }
        layout = Layout(
            (ranked_by,),
            variables_by_dimension,
            by_model_and_point=("donor", "baseline_prediction"),
        )
        layout.check(result)
        return loaded(layout.restored(result), [ranked_by]).assign_coords(metric=[ranked_by])

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Average the saved ranking variable over draws and models, weighting by their points.

        It cannot be scored again, so a part of the points, or pooled models, are refused.
        """
        result = facet.result
        is_masked = not self.counted_points(result).all()
        if facet.groups is not None or is_masked or not holds_all_points(result):
            raise _only_as_saved(result, "for a part of the points", "Run it with those as `rows`")
        if combine == "pooled" and result.sizes["model"] > 1:
            raise _only_as_saved(result, "for pooled models", "Leave out `combine`")

        saved = result.variables[result.attrs["ranked_by"]]
        if "label" in saved.dims:
            saved = saved.sum("label")
        if "draw" not in saved.dims:
            result = result.drop_dims("draw")
            saved = saved.set_dims({"draw": 1, **saved.sizes})
        importance_by_draw = saved.transpose("model", "feature", "draw").values
        of_models = importance_by_draw.mean(axis=2)
        columns: Columns = {
            "importance": weighted_mean(of_models, result.variables["n_points"].values),
            "sd_models": sample_sd(of_models, axis=0),
        }
        result = result.assign(importance=(("model", "feature", "draw"), importance_by_draw))
        return [Importances(result, columns)]

    def deletions(
        self,
        results: Sequence[xr.Dataset],
        masks_of_groups: Sequence[np.ndarray],
        clusters: Within,
        combine: str,
    ) -> Deletions:
        """Refuse an interval, as the result does not say how the points make up its values."""
        raise _only_as_saved(results[0], "for other samples of points", "Leave out `ci`")

    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        """Return the name of the ranking variable in words. It is the same if ``is_relative``."""
        return names(results[0], "metric")[0].replace("_", " ").capitalize()


def _only_as_saved(result: xr.Dataset, wanted: str, remedy: str) -> PatchimpError:
    """Return the error for a number that does not follow from a result's ranking variable.

    ``wanted`` says which, as in "for pooled models".
    """
    return PatchimpError(
        f"This result holds one {result.attrs['ranked_by']!r} for each model and feature, from "
        f"which none follows {wanted}. {remedy}."
    )
