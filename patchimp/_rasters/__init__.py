"""Find rasters, put them on one grid, and read their cells."""
