"""Read the user's table of points."""
