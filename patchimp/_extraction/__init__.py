"""Cut patches from rasters about points, into a store.

A raster gives *windows*, with one band for each layer. They become *patches* when each categorical
layer is spread over a channel for each class. A *bundle* is the points that one task cuts.
"""
