"""Long lists of operations read best as plain words."""


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())
