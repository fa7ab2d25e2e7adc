"""Read a Keras model into a graph, and run pieces of it."""
