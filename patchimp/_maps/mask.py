"""Which of a map's cells are in its mask, found once and kept as one bit for each."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from patchimp._rasters.grid import Grid, Tile
from patchimp._rasters.zones import Zones

_TILE_HEIGHT, _TILE_WIDTH = 256, 2048  # The width is a multiple of 8, so tiles fill whole bytes.


@dataclass(frozen=True, eq=False)
class CellMask:
    """Rows and columns are counted from the map's north-west cell."""

    box: Tile
    """A rectangle that holds all the cells in the mask."""
    bits: np.ndarray  # (row, col / 8), of the box

    @classmethod
    def of(cls, zones: Zones, grid: Grid) -> "CellMask | None":
        """Find the cells of a map's grid that some zones cover, or return None if none is."""
        bits = np.zeros((grid.height, -(-grid.width // 8)), np.uint8)
        for tile in tiles_of(grid.height, grid.width):
            is_covered = zones.covers(grid.part(tile))
            if is_covered.any():
                rows, first_byte = slice(tile.rows.start, tile.rows.stop), tile.cols.start // 8
                packed = np.packbits(is_covered, axis=1)
                bits[rows, first_byte : first_byte + packed.shape[1]] = packed
        used_rows, used_bytes = np.flatnonzero(bits.any(axis=1)), np.flatnonzero(bits.any(axis=0))
        if not used_rows.size:
            return None
        top, bottom = int(used_rows[0]), int(used_rows[-1]) + 1
        first_byte, end_byte = int(used_bytes[0]), int(used_bytes[-1]) + 1
        box = Tile(range(top, bottom), range(8 * first_byte, 8 * end_byte))
        return cls(box, bits[top:bottom, first_byte:end_byte].copy())

    @property
    def checksum(self) -> int:
        """A number that differs for a mask of other cells: of its bounding box and its bits."""
        return zlib.crc32(self.bits.data, zlib.crc32(repr(self.box).encode()))

    def holds(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Tell, as (row, col), which cells of some rows and columns are in the mask.

        ``bits`` has one bit for each cell of the bounding ``box``, eight columns to a byte.
        """
        down, across = rows - self.box.rows.start, cols - self.box.cols.start
        is_row_in_box = (down >= 0) & (down < len(self.box.rows))
        is_col_in_box = (across >= 0) & (across < len(self.box.cols))
        down, across = down[is_row_in_box], across[is_col_in_box]
        bit_of_col = (128 >> across % 8).astype(np.uint8)
        is_set = self.bits[np.ix_(down, across // 8)] & bit_of_col != 0
        is_held = np.zeros((len(rows), len(cols)), bool)
        is_held[np.ix_(is_row_in_box, is_col_in_box)] = is_set
        return is_held


def tiles_of(height: int, width: int) -> Iterator[Tile]:
    """Cut a grid of this shape into tiles that are small enough to ask a mask about."""
    for top in range(0, height, _TILE_HEIGHT):
        rows = range(top, min(top + _TILE_HEIGHT, height))
        for left in range(0, width, _TILE_WIDTH):
            yield Tile(rows, range(left, min(left + _TILE_WIDTH, width)))
