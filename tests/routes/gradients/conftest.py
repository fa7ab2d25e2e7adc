from importlib.util import find_spec

from tests.routes.first_layer.conftest import one_torch_thread  # noqa: F401

collect_ignore_glob = [] if find_spec("torch") else ["*"]
if not find_spec("keras"):
    collect_ignore_glob.append("*keras*")
