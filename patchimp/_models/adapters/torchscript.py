"""All that is asked of TorchScript, which PyTorch deprecated in 2.14 and dropped in 2.16."""

import io
from contextlib import AbstractContextManager, nullcontext

import torch

_IS_AVAILABLE = hasattr(torch, "jit") and hasattr(torch.jit, "script")


def is_scripted(module: object) -> bool:
    """Return whether the user made this module by scripting or tracing."""
    return _IS_AVAILABLE and isinstance(module, torch.jit.ScriptModule)


def unoptimised() -> AbstractContextManager[None]:
    """Return a context in which scripted modules run their operations just as they were written."""
    return torch.jit.optimized_execution(False) if _IS_AVAILABLE else nullcontext()


def load_scripted(saved: bytes) -> torch.nn.Module:
    """Rebuild a scripted module on a worker, from what its `save_to_buffer` gave."""
    return torch.jit.load(io.BytesIO(saved))
