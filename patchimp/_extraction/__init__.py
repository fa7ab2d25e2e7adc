"""Cut patches from rasters about points, into a store."""
