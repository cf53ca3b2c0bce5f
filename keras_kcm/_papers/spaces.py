"""The sets on which the regression experiments draw their inputs, and their true functions."""

import numpy as np

DIMENSIONS = {"line": 1, "circle": 2, "sphere": 3, "curve": 10, "square": 2}


def draw(space: str, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points of about unit extent, and their coordinates in [0, 1] on the space."""
    position = rng.random((count, 2 if space in ("sphere", "square") else 1))
    return embed(space, position), position


def embed(space: str, position: np.ndarray) -> np.ndarray:
    if space in ("line", "square"):
        return position
    if space == "curve":  # An open arc that winds through all ten dimensions.
        angles = np.pi * position * np.linspace(0.5, 1.5, 5)
        return np.hstack([np.cos(angles), np.sin(angles)]) / 7
    angle = 2 * np.pi * position[:, :1]
    ring = np.hstack([np.cos(angle), np.sin(angle)])
    if space == "circle":
        return ring / 2
    height = 2 * position[:, 1:] - 1  # Uniform height makes the points uniform on the sphere.
    return np.hstack([np.sqrt(1 - height**2) * ring, height]) / 2


def waves(x: np.ndarray) -> np.ndarray:
    """A smooth function of about unit size: eight plane waves, the same ones at every call."""
    rng = np.random.default_rng(0)
    frequencies = 8 * rng.normal(size=(8, x.shape[1])) / x.shape[1] ** 0.5
    return np.cos(x @ frequencies.T + rng.uniform(0, 2 * np.pi, 8)).sum(1) / 2


def sobolev(position: np.ndarray, smoothness: float) -> np.ndarray:
    """A product over the coordinates of a cosine series with amplitudes `k^-(smoothness + 1/2)`.

    It has every Sobolev order below `smoothness` in each coordinate, and no more.
    """
    k = np.arange(1, 501)
    amplitudes = np.random.default_rng(0).choice([-1, 1], len(k)) * k ** -(smoothness + 0.5)
    return np.prod(np.cos(np.pi * position[..., None] * k) @ amplitudes, axis=1)
