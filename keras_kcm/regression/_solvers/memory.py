"""Chooses a solver and shares the memory budget, before anything large is allocated."""

import os
from typing import NamedTuple

from keras_kcm.regression._solvers.operators import DENSE_ROWS, TILE_BYTES, count_tiles

SOLVERS = ("auto", "eigen", "lanczos", "low_rank", "local")
_WORKSPACE = 24 * TILE_BYTES  # Tiles in flight and the temporaries of one block.
_MIN_PRODUCTS = 64
# Rows up to which "auto" solves exactly when it also chooses the steps. Given steps ask for one
# particular iterate, and get it until too many tiles are computed again for each product.
_EXACT_ROWS = 12_288
_MAX_RECOMPUTED = 512
_DEFAULT_CENTERS = {"low_rank": 3072, "local": 1024}
_CELL_SIZES = (1024, 512, 256)


class Limits(NamedTuple):
    """The user's limits on a solve."""

    solver: str
    memory_budget: float
    max_products: int
    num_centers: int | None
    prefers_exact: bool = False


class Plan(NamedTuple):
    """A route within the limits."""

    solver: str
    max_products: int = 0
    matrix_bytes: int = 0
    num_centers: int = 0
    cell_size: int = 0
    workers: int = 0


def plan(limits: Limits, shape: tuple[int, int], num_targets: int, fold_sizes: list[int]) -> Plan:
    """Plans a solve on all rows and on each fold, or refuses with the memory it would need."""
    num_rows, num_features = shape
    systems, held_out = len(fold_sizes) + 1, sum(fold_sizes)
    runs = systems * num_targets
    # Copies of the data, each row's neighbours, and the vectors of a Lanczos step.
    fixed = _WORKSPACE + 8 * num_rows * (4 * num_features + 32 + 8 * runs)
    free = limits.memory_budget - fixed

    def require(size: float, route: str) -> None:
        if size > free:
            raise ValueError(
                f"Fitting {num_rows:,} rows and {num_targets} target(s) by {route} needs about "
                f"{(fixed + size) / 2**30:.3g} GiB, but `memory_budget` is "
                f"{limits.memory_budget / 2**30:.3g} GiB ({limits.memory_budget:,.0f} bytes). "
                "Raise it, fit fewer rows or targets, or use solver='auto' with few `num_centers`."
            )

    def lanczos_bytes(length: int, products: int) -> int:
        """The basis and a copy of its last chunk, the read-outs, and two sets of eigenvectors."""
        return 8 * runs * ((products + 64) * length + products * (held_out + 2 * products))

    def affordable(length: int, allowance: float) -> int:
        products = min(limits.max_products, length)
        while products > _MIN_PRODUCTS and lanczos_bytes(length, products) > allowance:
            products = max(_MIN_PRODUCTS, products * 15 // 16)
        return products

    eigen_bytes = 8 * (systems + 4) * num_rows**2
    # Many targets share one eigendecomposition, but each needs a Lanczos run of its own.
    small = systems * num_rows**3 <= 2**30 * num_targets and eigen_bytes <= free
    if limits.solver == "eigen" or (limits.solver == "auto" and small):
        require(eigen_bytes, "eigendecomposition")
        return Plan("eigen")

    if limits.solver in ("auto", "lanczos"):
        dense_bytes = 16 * num_rows**2 if num_rows <= DENSE_ROWS else 0
        spare = free - (dense_bytes or count_tiles(num_rows) * TILE_BYTES)
        products = affordable(num_rows, max(spare, free / 5))
        needed = dense_bytes + lanczos_bytes(num_rows, products)
        max_tiles = int((free - needed) // TILE_BYTES)
        # Against a fixed share of the budget, so that more rows never bring the exact route back.
        recomputed = count_tiles(num_rows) - 0.8 * free / TILE_BYTES
        practical = recomputed <= _MAX_RECOMPUTED and needed <= free
        practical &= limits.prefers_exact or num_rows <= _EXACT_ROWS
        if limits.solver == "lanczos" or practical or num_rows <= DENSE_ROWS:
            require(needed, "Lanczos")
            return Plan("lanczos", products, max_tiles * TILE_BYTES)

    def low_rank_bytes(centers: int) -> int:
        return 8 * centers * ((2 * systems + 3) * centers + 2 * held_out + 4096)

    solver = "low_rank" if limits.solver == "low_rank" else "local"
    centers = min(limits.num_centers or _DEFAULT_CENTERS[solver], num_rows)
    while not limits.num_centers and centers > 256 and low_rank_bytes(centers) > 0.75 * free:
        centers = max(256, centers - 256)
    products = affordable(centers, free - low_rank_bytes(centers))
    require(low_rank_bytes(centers) + lanczos_bytes(centers, products), f"{centers:,} centres")
    if solver == "low_rank":
        return Plan(solver, products, num_centers=centers)

    # A row is in three cells, and each held-out row has a share in every cell.
    for size in _CELL_SIZES:
        kept = 8 * num_rows * (6 * (num_targets + 1) + 6 * held_out // size)
        cell_bytes = 8 * size * (4 * size + 256 * num_targets)
        if kept + cell_bytes <= free:
            break
    require(kept + cell_bytes, f"cells of {size} rows")
    workers = min(os.cpu_count() or 1, int((free - kept) // cell_bytes))
    return Plan(solver, products, num_centers=centers, cell_size=size, workers=workers)
