"""Read a PyTorch module into a graph, and run pieces of it."""
