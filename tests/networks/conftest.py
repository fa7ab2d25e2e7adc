from importlib.util import find_spec

collect_ignore_glob = []
if not all(map(find_spec, ["torch", "onnx", "onnxruntime"])):
    collect_ignore_glob.append("*")
if not find_spec("keras"):
    collect_ignore_glob.append("*keras*")
