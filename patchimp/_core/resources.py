"""How much memory there is to work with."""


def memory_short_of(nbytes: int) -> int | None:
    """The memory of this machine, container or batch job, if it is less than ``nbytes``."""
    if nbytes <= 512 << 20:  # not worth importing distributed for
        return None
    from distributed.system import MEMORY_LIMIT

    return MEMORY_LIMIT if nbytes > MEMORY_LIMIT else None
