"""Refuse at once what would not fit in memory."""

from patchimp._core.errors import PatchimpError


def check_fits(what: str, nbytes: int, copies: int, remedy: str) -> None:
    """Compare with the memory of this machine, container or batch job."""
    if copies * nbytes <= 512 << 20:  # not worth importing distributed for
        return
    from distributed.system import MEMORY_LIMIT

    if copies * nbytes > MEMORY_LIMIT:
        raise PatchimpError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, and up to {copies} times that on the way, "
            f"but there is {MEMORY_LIMIT / 1e9:,.1f} GB of memory. {remedy}"
        )
