"""Choose PyTorch's device, and let threads take turns on it."""

import threading
from contextlib import AbstractContextManager, nullcontext

import torch

from patchimp._core.errors import PatchimpError

_GPU_LOCK = threading.RLock()


def find_device(name: str) -> torch.device:
    """Return the device of this name, such as "cuda", once a tensor has been made on it."""
    try:
        with turn_on(torch.device(name)):
            return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise PatchimpError(
            f"PyTorch cannot use device={name!r} ({reason:.200}). Leave `device` out, or install "
            "a build of PyTorch for that device."
        ) from error


def turn_on(*devices: torch.device) -> AbstractContextManager[object]:
    """Return a context in which this thread has its turn on these devices.

    Any work off the CPU needs it, copies included, as two threads crash an Apple GPU.
    """
    return nullcontext() if all(device.type == "cpu" for device in devices) else _GPU_LOCK
