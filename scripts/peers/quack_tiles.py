"""The tiles in which quack is timed. Each takes seconds to compile, so these are only some of its own."""

from __future__ import annotations

# Rows, the columns of gate and up together, and whether two warpgroups take whole tiles alternately.
_SHAPES = [(128, 256, False), (128, 224, False), (256, 192, False), (128, 192, True), (128, 128, True)]

# Each with a cluster of two along M, and along N.
QUACK_TILES = {
    f"{rows}x{columns}/{down}x{across}": {
        "tile_m": rows,
        "tile_n": columns,
        "pingpong": ping_pong,
        "cluster_m": down,
        "cluster_n": across,
    }
    for rows, columns, ping_pong in _SHAPES
    for down, across in [(2, 1), (1, 2)]
}
