"""What a kind of result must hold, and how it is put back in shape after it was narrowed."""

from collections.abc import Mapping
from dataclasses import dataclass

import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._folders.version import check_format

# Every result has these along `model` alone, except `donor_distance` if it has no coordinates.
_VARIABLES_OF_MODELS = (
    *("n_points", "n_alone", "n_in_sample", "route", "donor_distance"),
    *("transform", "clip_low", "clip_high"),
)


@dataclass(frozen=True)
class Layout:
    """The variables of one kind of result, by the dimensions that they need."""

    needed: tuple[str, ...]  # those that every report reads, the main one first
    # Selecting one label, as in `.sel(model="cnn")`, drops a dimension that these get back.
    variables_by_dimension: Mapping[str, tuple[str, ...]]
    by_model_and_point: tuple[str, ...]  # those listed under "model" above have no points
    without_points: tuple[str, ...] = ()  # any others that `where` must not spread over the points

    def check(self, result: xr.Dataset) -> None:
        """Refuse a Dataset that is no result, or has lost too much to be reported.

        ``self.needed`` names the variables that it must hold, the main one first.
        """
        main = self.needed[0]
        if main not in result.data_vars and "ranked_by" not in result.attrs:
            raise not_a_result(result, main)
        required = {*self.needed, *self.variables_by_dimension, "n_points", "n_in_sample"}
        if "ranked_by" not in result.attrs or not required <= set(result.variables):
            raise PatchimpError(
                "This result has lost attributes or variables, as happens in arithmetic or a mean. "
                "Pass it as patchimp.importance returned it, or narrowed with .sel()."
            )
        if not result.variables[main].size or not result.sizes.get("point", 1):
            raise _empty()
        check_format(result.attrs.get("patchimp_format"), "This result")

    def restored(self, result: xr.Dataset) -> xr.Dataset:
        """Return the result with its usual dimensions, however it was narrowed.

        A selection of one label drops a dimension, which is put back on the variables that need it.
        """
        self._check_points(result)
        if "point" in result.variables["n_points"].dims:
            result = self._unbroadcast(result)
        for dimension, variables in self.variables_by_dimension.items():
            if dimension in result.dims:
                continue
            if dimension == "model":
                variables = (*variables, *_VARIABLES_OF_MODELS, *self.by_model_and_point)
            present_names = [name for name in variables if name in result.variables]
            result = result.assign(result[present_names].expand_dims(dimension))
        return result

    def _check_points(self, result: xr.Dataset) -> None:
        """Refuse a result that has lost its dimension ``point``, or has gained others."""
        weight = result.variables.get("weight")
        has_plain_points = weight is None or weight.dims == ("point",)
        main_dimensions = set(result.variables[self.needed[0]].dims)
        if not has_plain_points or not main_dimensions <= {
            *self.variables_by_dimension,
            "target",
            "label",
            "point",
        }:
            raise PatchimpError(
                "This result is down to one point, or was averaged over points, or masked by more "
                "than its points. Choose several points with .isel(point=...), .where(...) on a "
                "column, or `by`; and models, features or targets with .sel()."
            )

    def _unbroadcast(self, result: xr.Dataset) -> xr.Dataset:
        """Drop the dimension ``point`` that xarray's `where` adds to variables that had none.

        Their values are read at the first point that was kept. Masked points stay masked.
        """
        is_kept = (result.variables["n_points"] > 0).isel(model=0, missing_dims="ignore").values
        if not is_kept.any():
            raise _empty()
        first_kept = is_kept.argmax()
        names_without_points = (
            *self.variables_by_dimension["model"],
            *_VARIABLES_OF_MODELS,
            *self.without_points,
        )
        return result.assign(
            {
                name: result.variables[name].isel(point=first_kept)
                for name in names_without_points
                if name in result
            }
        )


def loaded(result: xr.Dataset, variable_names: list[str]) -> xr.Dataset:
    """Compute some variables in one pass, so that a lazy run's models run once."""
    if not variable_names:
        return result
    return result.assign(result[variable_names].reset_coords(drop=True).compute())


def not_a_result(value: object, main_variable: str = "importance") -> PatchimpError:
    """Return the error for something that was passed in place of a result."""
    return PatchimpError(
        f"Expected a result of patchimp.importance, not a {type(value).__name__} without "
        f"its `{main_variable}`. Open a saved one with patchimp.open_result."
    )


def _empty() -> PatchimpError:
    return PatchimpError("This result is empty. Widen the selection that narrowed it.")
