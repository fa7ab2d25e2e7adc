"""The kind of a map: its features are ranked by their mean absolute attribution over an area."""

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._report.contents import output_of
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.explanation import as_percentage, label_with_output
from patchimp._report.kinds.kind import Columns, Facet, Importances, Key, Kind
from patchimp._report.kinds.maps.contents import by_output, checked_maps, shows_change

_LABELS = ("feature", "metric", "target", "label")  # the coordinates that a map's means keep


class MapKind(Kind):
    """A facet's result holds the map's means along ``zone``, and its groups are those zones."""

    name = "map"
    figures = ("map", "bar")
    has_points = False

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return a map with its usual dimensions, and defaults for any attributes that it lost."""
        maps = checked_maps(result).assign_coords(metric=["attribution"])
        default_attributes = {"targets": '["prediction"]', "target_kind": "continuous"}
        attrs = default_attributes | {"model_space": "none"} | maps.attrs
        return maps.assign_attrs(attrs, ranked_by="attribution")

    def of_class(self, result: xr.Dataset, name: str) -> xr.Dataset | None:
        """Return the map of the class ``name``, or None if the map is not by class."""
        return by_output(result, name)[name] if "label" in result.coords else None

    def facets(self, key: Key, result: xr.Dataset, by: object) -> list[Facet]:
        """Return a facet for each output of a map, which holds its means in the zones ``by``.

        ``key`` names the target. A facet's groups give each zone's position among those means.
        """
        # Imported here, so that a report of points loads neither GDAL nor PROJ.
        from patchimp._rasters.zones import open_zones
        from patchimp._report.kinds.maps.zonal import zonal_means

        zones = None if by is None else open_zones(by)
        # Each class has a prediction and a dominant feature of its own, so they are not summed.
        has_classes = result.sizes.get("label", 1) > 1
        facets = []
        for output, maps in by_output(result).items():
            zone_names, means = zonal_means(maps, zones)
            kept_coordinates = {
                name: maps[name].variable for name in _LABELS if name in maps.coords
            }
            means = means.assign_coords(kept_coordinates).assign_attrs(maps.attrs)
            positions = {zone: np.array([number]) for number, zone in enumerate(zone_names)}
            output_key = key | {"target": output} if has_classes else key
            facets.append(Facet(output_key, self, means, None if zones is None else positions))
        return facets

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Return each zone's table, whose columns are the means that the facet already holds."""
        importances = []
        for zone in range(facet.result.sizes["zone"]):
            means = facet.result.isel(zone=zone)
            columns: Columns = {
                str(name): means.variables[name].values[()] for name in means.data_vars
            }
            importances.append(Importances(means, columns))
        return importances

    def deletions(
        self,
        results: Sequence[xr.Dataset],
        masks_of_groups: Sequence[np.ndarray],
        clusters: Within,
        combine: str,
    ) -> Deletions:
        raise PatchimpError(
            "A map covers its whole area, so its means have no sampling interval. Leave out `ci`."
        )

    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        """Name the mean absolute attribution of some maps for an axis, in percent if relative."""
        is_change = all(shows_change(result) for result in results)
        preposition = "to the change in" if is_change else "to"
        label = label_with_output("Mean absolute attribution", results, preposition)
        return as_percentage(label, is_relative)

    def measurement_unit(self, result: xr.Dataset) -> Hashable:
        """Return what fixes the attributions' units: the output, or a classifier's transform."""
        is_continuous = result.attrs["target_kind"] == "continuous"
        return output_of(result) if is_continuous else result.attrs["model_space"]
