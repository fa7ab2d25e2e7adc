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
    stored: np.ndarray  # (point, channel)
    is_exact: bool
    """Whether the rasters are read just as they were for the store, and so should be equal."""
    dated_layers: list[str]
    """The layers that cannot be compared, as the points have dates of their own."""

    def differing_layers(self, patches: PatchCutter) -> list[str]:
        """Name the layers whose rasters differ from the store's (point, channel) centres.

        If they should be equal, as ``is_exact`` says, a small difference at one point counts.
        Otherwise most points must differ by half a standard deviation. Dated layers are passed
        over.
        """
        cutter = replace(patches, window=1).cutter(self.rows, self.cols)
        centres = cutter(slice(None))[:, :, 0, 0]
        stored = pd.DataFrame(self.stored.astype(float))  # whose statistics pass over gaps
        differences = abs(stored - centres) - ROUNDING * abs(centres)
        spreads = stored.std(ddof=0)
        if self.is_exact:
            # Warping rounds differently on a grid of another extent.
            differs = (differences > spreads / 100).any()
        else:
            differs = (differences > spreads / 2).sum() > differences.count() / 2
        layers = np.array(list(patches.layer_of_channel.values()))[differs.to_numpy()]
        return [layer for layer in dict.fromkeys(layers.tolist()) if layer not in self.dated_layers]
