"""Compare the rasters of a map with the store, at a few of the store's own points."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from patchimp._maps.patches import PatchCutter

ROUNDING = 1e-4  # relative, of a value that has been through a table


@dataclass(frozen=True, eq=False)
class Comparison:
    """What the store holds at the centres of some points' patches."""

    rows: np.ndarray
    cols: np.ndarray
    """The points' cells on the grid of the patches."""
    stored_centres: np.ndarray  # (point, channel)
    should_be_equal: bool
    """Whether the rasters are read just as they were for the store, and so should be equal."""
    dated_layers: list[str]
    """The layers that cannot be compared, as the points have dates of their own."""

    def differing_layers(self, cutter: PatchCutter) -> list[str]:
        """Name the layers whose rasters differ from the store's (point, channel) centres.

        If they should be equal, a small difference at one point counts. Otherwise most points must
        differ by half a standard deviation. ``rows`` and ``cols`` are the points' cells.
        """
        read = replace(cutter, window=1).slice_reader(self.rows, self.cols)
        centres = read(slice(None))[:, :, 0, 0]
        # The statistics of a DataFrame pass over gaps.
        stored_centres = pd.DataFrame(self.stored_centres.astype(float))
        differences = abs(stored_centres - centres) - ROUNDING * abs(centres)  # beyond rounding
        spreads = stored_centres.std(ddof=0)  # (channel,)
        if self.should_be_equal:
            # Warping rounds differently on a grid of another extent.
            differs = (differences > spreads / 100).any()
        else:
            differs = (differences > spreads / 2).sum() > differences.count() / 2
        layers = np.array(list(cutter.layer_of_channel.values()))[differs.to_numpy()]
        return [layer for layer in dict.fromkeys(layers.tolist()) if layer not in self.dated_layers]
