"""Choose PyTorch's device, and keep its arithmetic at full precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from patchimp._core.errors import PatchimpError

_TURN = threading.RLock()


def find_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, TypeError, ImportError) as error:
        raise PatchimpError(
            f"PyTorch cannot use device={name!r} ({str(error).splitlines()[0]:.200}). Leave "
            "`device` out, or install a build of PyTorch for that device."
        ) from error


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off TF32, whose rounding would be taken for the effect of a swap.

    The switches belong to the process, so threads take turns; they share one GPU in any case.
    """
    if device.type != "cuda":
        with nullcontext() if device.type == "cpu" else _TURN:  # two threads crash an Apple GPU
            yield
        return
    owners = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]
    with _TURN:
        before = [owner.fp32_precision for owner in owners]
        try:
            for owner in owners:
                owner.fp32_precision = "ieee"
            yield
        finally:
            for owner, value in zip(owners, before, strict=True):
                owner.fp32_precision = value
