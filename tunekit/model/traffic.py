"""How many bytes cross the DRAM bus, given what the L2 cache can keep."""

import math

from tunekit.core.footprint import Footprint, Raster


def dram_bytes(footprint: Footprint, in_flight: int, spill_bytes: int, cache_bytes: float) -> float:
    """The unavoidable bytes, plus the re-reads that miss with `in_flight` tiles under way.

    `spill_bytes` is what one program spills. It is written and read back in every step.
    """
    reread = footprint.tile_reread_bytes
    total = footprint.dram_bytes + footprint.tiles * reread * _miss(in_flight * reread, cache_bytes)
    spills = footprint.tiles * footprint.steps * spill_bytes
    # Dirty lines reach DRAM even from a cache that has room, once streaming data pushes them out.
    total += spills * (0.25 + 1.75 * _miss(in_flight * spill_bytes, cache_bytes))
    if raster := footprint.raster:
        grids = footprint.tiles // (raster.rows * raster.cols)
        total += grids * _panel_rereads(raster, in_flight, cache_bytes)
    return total


def _panel_rereads(raster: Raster, in_flight: int, cache_bytes: float) -> float:
    # The tiles in flight cover `height` x `width` of the grid, and fetch each panel once.
    height = min(max(raster.group_rows, in_flight / raster.cols), raster.rows)
    width = min(max(in_flight / height, 1), raster.cols)
    group_bytes = height * raster.row_panel_bytes
    all_cols_bytes = raster.cols * raster.col_panel_bytes
    # A group's row panels are needed again by its next wave, the column panels by the next group.
    row_misses = _miss(group_bytes + width * raster.col_panel_bytes, cache_bytes)
    col_misses = _miss(group_bytes + all_cols_bytes, cache_bytes)
    rows_again = (raster.cols / width - 1) * raster.rows * raster.row_panel_bytes
    cols_again = (raster.rows / height - 1) * all_cols_bytes
    return rows_again * row_misses + cols_again * col_misses


def _miss(working_bytes: float, cache_bytes: float) -> float:
    """The share of re-reads that miss. A hashed cache starts to lose lines before it is full."""
    return -math.expm1(-((working_bytes / cache_bytes) ** 2))
