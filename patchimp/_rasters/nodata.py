"""Check the nodata codes that the user gives for layers."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from patchimp._core.errors import PatchimpError, unknown
from patchimp._core.nodata import listed_codes
from patchimp._rasters.coding import Coding, finite_codes
from patchimp._rasters.raster import Codes, Raster

_CodeOrCodes: TypeAlias = float | Sequence[float] | None
Nodata: TypeAlias = Literal["auto"] | _CodeOrCodes | Mapping[str, _CodeOrCodes]


def given_codes(nodata: Nodata, rasters: Sequence[Raster]) -> Codes:
    """Return the codes that ``nodata`` gives each layer. Those it leaves out are to be searched.

    An empty list keeps the file's own codes only, and None drops even those. A code is inherited if
    the layer was computed from a raster that declared it.
    """
    coding_by_layer: dict[str, Coding] = {}
    for raster in rasters:
        coding_by_layer.update(zip(raster.layers, raster.codings, strict=True))
    if isinstance(nodata, str) and nodata == "auto":
        return {}
    if nodata is None:
        return {
            layer: None if coding.has_inherited_codes else []
            for layer, coding in coding_by_layer.items()
        }
    if isinstance(nodata, Mapping):
        return _codes_by_layer(nodata, coding_by_layer)

    codes_for_all = list(finite_codes(listed_codes(nodata)))
    # A code meant for all layers does not say whether another, inherited one still holds.
    return {
        layer: codes_for_all
        for layer, coding in coding_by_layer.items()
        if not coding.has_inherited_codes or set(coding.declared_codes) <= set(codes_for_all)
    }


def _codes_by_layer(nodata: Mapping[str, _CodeOrCodes], codings: Mapping[str, Coding]) -> Codes:
    """Check the user's mapping of layers to nodata codes, and return a list for each.

    None means that no code is masked, not even the file's. A layer that only inherited its code
    from a raster that it was computed from gets None if the user lists no code.
    """
    codes: dict[str, list[float] | None] = {}
    for layer, layer_codes in nodata.items():
        if layer not in codings:
            raise unknown("layer in `nodata`", layer, codings)
        codes[layer] = (
            None if layer_codes is None else list(finite_codes(listed_codes(layer_codes)))
        )
        if codings[layer].has_inherited_codes and not codes[layer]:
            codes[layer] = None
    return codes


def refuse_inherited_codes(raster: Raster) -> None:
    """Refuse a computed layer that carries its source's code, if the user has not settled that."""
    for layer, coding in zip(raster.layers, raster.codings, strict=True):
        if coding.has_inherited_codes and coding.declared_codes:
            codes = coding.declared_codes
            spelt = ", ".join(f"{code:.10g}" for code in dict.fromkeys(codes))
            raise PatchimpError(
                f"Layer {layer!r} carries the nodata code {spelt}, but is not as it was read from "
                "a file, so its missing cells may have been mixed into others, and true values "
                "may equal the code. Mask its source before computing: open it with "
                "mask_and_scale=True, or use .where(source != code).drop_attrs(deep=False). "
                f"If it is right as it stands, pass nodata={{{layer!r}: None}} to keep every "
                f"value, or nodata={{{layer!r}: {codes[0]:.10g}}} to mask that code."
            )
