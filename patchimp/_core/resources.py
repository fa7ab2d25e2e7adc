"""Refuse at once what would not fit in memory."""

from patchimp._core.errors import PatchimpError

# This much fits anywhere, so it is not worth importing distributed to ask.
_ALWAYS_FITS_BYTES = 512 << 20


def check_fits(what: str, nbytes: int, copies: int, remedy: str) -> None:
    """Refuse if ``copies`` times ``nbytes`` outgrow this machine, container or batch job.

    The error begins with ``what`` would take the memory, and ends with the ``remedy``.
    """
    peak_bytes = copies * nbytes
    if peak_bytes <= _ALWAYS_FITS_BYTES:
        return
    from distributed.system import MEMORY_LIMIT

    if peak_bytes > MEMORY_LIMIT:
        raise PatchimpError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, and up to {copies} times that on the way, "
            f"but there is {MEMORY_LIMIT / 1e9:,.1f} GB of memory. {remedy}"
        )
