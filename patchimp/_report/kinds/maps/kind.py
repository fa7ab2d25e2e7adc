"""The kind of a map: its features are ranked by their mean absolute attribution over an area."""

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._report.contents import output_of
from patchimp._report.jackknife import Deletions
from patchimp._report.kinds.explanation import as_percentage, label_of_size
from patchimp._report.kinds.kind import Columns, Facet, Importances, Key, Kind
from patchimp._report.kinds.maps.contents import by_output, checked_maps, shows_change

_LABELS = ("feature", "metric", "target", "label")  # the coordinates that a map's means keep


class MapKind(Kind):
    """A facet's result holds the map's means along ``zone``, and its groups are those zones."""

    name = "map"
    figures = ("map", "bar")
    has_points = False

    def checked(self, result: xr.Dataset) -> xr.Dataset:
        maps = checked_maps(result).assign_coords(metric=["attribution"])
        lost_attributes = {"targets": '["prediction"]', "target_kind": "continuous"}
        attrs = lost_attributes | {"model_space": "none"} | maps.attrs
        return maps.assign_attrs(attrs, ranked_by="attribution")

    def of_class(self, result: xr.Dataset, name: str) -> xr.Dataset | None:
        return by_output(result, name)[name] if "label" in result.coords else None

    def facets(self, key: Key, result: xr.Dataset, by: object) -> list[Facet]:
        # Imported here, so that a report of points loads neither GDAL nor PROJ.
        from patchimp._rasters.zones import open_zones
        from patchimp._report.kinds.maps.zonal import zonal_means

        zones = None if by is None else open_zones(by)
        # Each class has a prediction and a dominant feature of its own, so they are not summed.
        has_classes = result.sizes.get("label", 1) > 1
        facets = []
        for output, maps in by_output(result).items():
            zone_names, means = zonal_means(maps, zones)
            labels = {name: maps[name].variable for name in _LABELS if name in maps.coords}
            means = means.assign_coords(labels).assign_attrs(maps.attrs)
            positions = {zone: np.array([number]) for number, zone in enumerate(zone_names)}
            output_key = key | {"target": output} if has_classes else key
            facets.append(Facet(output_key, self, means, None if zones is None else positions))
        return facets

    def importances(self, facet: Facet, combine: str) -> list[Importances]:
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
        masks: Sequence[np.ndarray],
        clusters: Within,
        combine: str,
    ) -> Deletions:
        raise PatchimpError(
            "A map covers its whole area, so its means have no sampling interval. Leave out `ci`."
        )

    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        is_change = all(shows_change(result) for result in results)
        joiner = "to the change in" if is_change else "to"
        label = label_of_size("Mean absolute attribution", joiner, results)
        return as_percentage(label, is_relative)

    def unit(self, result: xr.Dataset) -> Hashable:
        is_continuous = result.attrs["target_kind"] == "continuous"
        return output_of(result) if is_continuous else result.attrs["model_space"]
