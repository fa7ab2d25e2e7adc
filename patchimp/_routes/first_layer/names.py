"""Long lists of operations read best as plain words."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
