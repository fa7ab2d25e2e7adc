"""The versions of the package and of the files it writes."""

from importlib.metadata import version

from patchimp._core.errors import PatchimpError

__version__ = version("patchimp")
FORMAT = 1


def check_format(saved_format: object, what: str, newest: int = FORMAT) -> None:
    """Refuse a store, result or ``Inputs`` file, named by ``what``, of a later format."""
    if saved_format not in range(1, newest + 1):
        raise PatchimpError(
            f"{what} has format {saved_format}, and patchimp {__version__} reads up to format "
            f"{newest}. Upgrade patchimp to open it."
        )
