"""The versions of the package and of the files it writes."""

from importlib.metadata import version

from patchimp._core.errors import PatchimpError

__version__ = version("patchimp")
FORMAT = 1


def check_format(found: object, what: str) -> None:
    """Refuse a store, result or ``Inputs`` file that a later release wrote."""
    if found != FORMAT:
        raise PatchimpError(
            f"{what} has format {found}, and patchimp {__version__} reads format {FORMAT}. "
            "Upgrade patchimp to open it."
        )
