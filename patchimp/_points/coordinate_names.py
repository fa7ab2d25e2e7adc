"""Know the columns of coordinates by their names."""

import re
from collections.abc import Collection

from patchimp._core.errors import PatchimpError, listing

_LONGITUDES = ("longitude", "long", "lon", "lng")
_AXIS_WORDS = [
    *((east, north) for east in _LONGITUDES for north in ("latitude", "lat")),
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
    """The one pair of columns that is named as coordinates usually are.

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
    plain = {name: re.sub(r"[\W_]+", "", name).casefold() for name in names}
    pairs = {
        (x, y): None
        for east, north in _AXIS_WORDS
        for x in names
        for rest in _qualifiers(plain[x], east)
        for y in names
        if rest in _qualifiers(plain[y], north)
    }
    return list(pairs)


def is_longitude(name: str | None) -> bool:
    return any(word in (name or "").casefold() for word in _LONGITUDES)


def _qualifiers(name: str, word: str) -> list[tuple[str, str]]:
    """What stands before and after the word in the name, wherever it is of the usual kind."""
    rests = [(name[: found.start()], name[found.end() :]) for found in re.finditer(word, name)]
    return [rest for rest in rests if all(map(_QUALIFIERS.fullmatch, rest))]
