"""Choose PyTorch's device, and let threads take turns on it."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from patchimp._core.errors import PatchimpError

_TURN = threading.RLock()


def find_device(name: str) -> torch.device:
    try:
        with turn_on(torch.device(name)):
            return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, TypeError, ImportError) as error:
        raise PatchimpError(
            f"PyTorch cannot use device={name!r} ({str(error).splitlines()[0]:.200}). Leave "
            "`device` out, or install a build of PyTorch for that device."
        ) from error


def turn_on(*devices: torch.device) -> AbstractContextManager[Any]:
    """For any work on these devices, copies included, as two threads crash an Apple GPU."""
    return nullcontext() if all(device.type == "cpu" for device in devices) else _TURN
