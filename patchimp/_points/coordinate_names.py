"""Know the columns of coordinates by their names."""

import re
from collections.abc import Collection
from itertools import product

from patchimp._core.errors import PatchimpError, listing

_LONGITUDES = ("longitude", "long", "lon", "lng")
_LATITUDES = ("latitude", "lat")
# The words for x and for y that go together.
_AXIS_WORDS = [
    *product(_LONGITUDES, _LATITUDES),
    ("easting", "northing"),
    ("east", "north"),
    ("rechtswert", "hochwert"),
    ("x", "y"),
    ("utme", "utmn"),
    ("coordsx1", "coordsx2"),
]
# What may stand about one of those words. Anything at all would take `max` and `may` for a pair.
_QUALIFIERS = re.compile(
    r"(utm|coord(inate)?s?|koord|point|pos|proj|geo|gps|map|site|centroid|decimal|deg(rees)?|dec|"
    r"dd|m|wgs|nad|gda|mga|etrs|epsg|gk|rd|bng|zone|\d+[ns]?)*"
)


def find_coordinates(names: Collection[str]) -> tuple[str, str]:
    """Return the x and y of the one pair of columns that is named as coordinates usually are.

    >>> find_coordinates(["id", "LATGDA94", "LONGDA94", "max", "may"])
    ('LONGDA94', 'LATGDA94')
    """
    pairs = coordinate_pairs(names)
    if len(pairs) == 1:
        return pairs[0]
    if pairs:
        raise PatchimpError(
            f"Several pairs of columns could be the coordinates: {listing(pairs)}. Choose one "
            "with `x` and `y`."
        )
    raise PatchimpError(
        f"No pair of columns is named like coordinates among {listing(names, 20)}. Name them with "
        "`x` (easting or longitude) and `y`."
    )


def coordinate_pairs(names: Collection[str]) -> list[tuple[str, str]]:
    """List the (x, y) pairs of names that differ only in the axis, as UTMX and UTMY do.

    Besides its word for the axis, a name may hold only usual qualifiers, such as a unit or a CRS.
    So ``max`` and ``may`` are no pair.
    """
    bare_names = {name: re.sub(r"[\W_]+", "", name).casefold() for name in names}
    pairs = []
    for x_word, y_word in _AXIS_WORDS:
        x_candidates = _names_of_axis(bare_names, x_word)
        y_candidates = _names_of_axis(bare_names, y_word)
        for (x_name, x_qualifiers), (y_name, y_qualifiers) in product(x_candidates, y_candidates):
            if x_qualifiers == y_qualifiers and (x_name, y_name) not in pairs:
                pairs.append((x_name, y_name))
    return pairs


def is_longitude(name: str | None) -> bool:
    """Tell whether a column's name holds a word for longitude."""
    return name is not None and any(word in name.casefold() for word in _LONGITUDES)


def _names_of_axis(bare_names: dict[str, str], word: str) -> list[tuple[str, tuple[str, str]]]:
    """List the names that are the word with usual qualifiers, each with those before and after.

    ``bare_names`` maps each name to its letters and digits in lower case.

    >>> _names_of_axis({"UTM_X (m)": "utmxm", "max": "max"}, "x")
    [('UTM_X (m)', ('utm', 'm'))]
    """
    candidates = []
    for name, bare_name in bare_names.items():
        for match in re.finditer(word, bare_name):
            before, after = bare_name[: match.start()], bare_name[match.end() :]
            if _QUALIFIERS.fullmatch(before) and _QUALIFIERS.fullmatch(after):
                candidates.append((name, (before, after)))
    return candidates
