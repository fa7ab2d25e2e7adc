from importlib.util import find_spec

import pytest

collect_ignore_glob = []
if not all(map(find_spec, ["torch", "onnx", "onnxruntime"])):
    collect_ignore_glob.append("*")
if not find_spec("keras"):
    collect_ignore_glob.append("*keras*")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On networks this small, a second thread only waits for the first."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
