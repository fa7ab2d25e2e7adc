"""Read an ONNX model into a graph, and run pieces of it."""
