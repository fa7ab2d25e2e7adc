"""TorchScript for the tests that need it. They skip on a PyTorch that has dropped it."""

import pytest
import torch


def jit():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit
