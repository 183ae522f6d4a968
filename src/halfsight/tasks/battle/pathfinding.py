"""Pathfinding by precomputed all-pairs shortest paths between cells."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from halfsight.tasks.battle import terrain
from halfsight.tasks.battle.maps import MAP_SIZE, Layout

MAX_EDGE_LENGTH = 4
"""The maximum distance between consecutive waypoints, in cells."""
CLEARANCE = 0.35
"""A segment is clear if the terrain within this distance of it is pathable."""


class PathTable:
    """The next waypoint of the shortest ground path, for every pair of cells.

    Args:
        layout: The map's terrain.
    """

    def __init__(self, layout: Layout) -> None:
        # SciPy is slow to import, and maps without obstacles do not need it.
        from scipy.sparse.csgraph import shortest_path

        grid = terrain.make_pathing_grid(layout)
        cells = np.argwhere(grid)
        offsets = cells[None] - cells[:, None]
        lengths = np.hypot(offsets[..., 0], offsets[..., 1])
        line_of_sight = _compute_line_of_sight(grid, cells)
        edge_lengths = np.where(
            line_of_sight & (lengths <= MAX_EDGE_LENGTH), lengths, 0
        )
        # A small cost per edge makes one long edge cheaper than two collinear ones.
        _, predecessors = shortest_path(
            edge_lengths + 1e-3 * (edge_lengths > 0), return_predecessors=True
        )
        waypoints = cells[predecessors.T.clip(0)] - cells[:, None]
        waypoints[line_of_sight | (predecessors.T < 0)] = 0

        all_cells = np.argwhere(np.ones_like(grid))
        squared_distance = np.square(all_cells[:, None] - cells[None]).sum(-1)
        self._cell_count = len(cells)
        self._nearest_cell = squared_distance.argmin(1).astype(np.int32)
        # Pack both coordinates into one byte, so that a query is one gather.
        packed = (waypoints[..., 0] + 8) * 16 + waypoints[..., 1] + 8
        self._packed_waypoints = packed.astype(np.uint8).ravel()

    def get_next_waypoint(
        self,
        x: Float[Array, "*shape"],
        y: Float[Array, "*shape"],
        to_x: Float[Array, "*shape"],
        to_y: Float[Array, "*shape"],
    ) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
        """Return the offset of the next waypoint from (`x`, `y`) to (`to_x`, `to_y`).

        The offset is (0, 0) where the straight line is clear.
        """
        pair_index = self._get_cell_index(x, y) * self._cell_count
        pair_index += self._get_cell_index(to_x, to_y)
        packed = jnp.take(self._packed_waypoints, pair_index, mode="clip")
        packed = packed.astype(jnp.int32)
        return ((packed >> 4) - 8).astype(x.dtype), ((packed & 15) - 8).astype(x.dtype)

    def _get_cell_index(
        self, x: Float[Array, "*shape"], y: Float[Array, "*shape"]
    ) -> Int[Array, "*shape"]:
        index = x.astype(jnp.int32) * MAP_SIZE + y.astype(jnp.int32)
        return jnp.take(self._nearest_cell, index, mode="clip")


def _compute_line_of_sight(
    grid: Bool[np.ndarray, "x y"], cells: Int[np.ndarray, "cell 2"]
) -> Bool[np.ndarray, "cell cell"]:
    """Return whether the segment between each pair of cell centres is clear."""
    subdivisions = 4
    centres = (np.arange(MAP_SIZE * subdivisions) + 0.5) / subdivisions
    has_clearance = np.ones((len(centres), len(centres)), bool)
    for dx, dy in CLEARANCE * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)]):
        x, y = (
            np.clip(centres + offset, 0, MAP_SIZE - 1).astype(int)
            for offset in (dx, dy)
        )
        has_clearance &= grid[np.ix_(x, y)]

    start_index, end_index = np.triu_indices(len(cells))
    start = ((cells[start_index] + 0.5) * subdivisions).T.astype(np.float32)
    span = ((cells[end_index] - cells[start_index]) * subdivisions).T.astype(np.float32)
    is_clear = np.ones(len(start_index), bool)
    for fraction in np.linspace(0, 1, MAP_SIZE + 1, dtype=np.float32):
        x, y = (start + fraction * span).astype(np.int32)
        is_clear &= has_clearance[x, y]
    line_of_sight = np.zeros((len(cells), len(cells)), bool)
    line_of_sight[start_index, end_index] = is_clear
    line_of_sight[end_index, start_index] = is_clear
    return line_of_sight
