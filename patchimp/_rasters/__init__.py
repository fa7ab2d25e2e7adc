"""Find rasters, put them on one grid, and read their cells.

`sources.open_rasters` turns what the user passed into `Raster` objects, `stack.align` puts them on
one grid, and a `StackedRaster` of that stack cuts windows and tiles.

A cell's *number* is what its file or array holds. Its *value* is float32, scaled, and NaN where
the cell is missing. A *chunk* is a part of a file that can only be read whole.
"""
