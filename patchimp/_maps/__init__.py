"""From points to the whole map: what drives the prediction in every cell."""
