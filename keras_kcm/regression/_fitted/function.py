"""What a fit leaves: the function from raw features to predictions."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_kcm.regression._kernels.forms import tiles
from keras_kcm.regression._kernels.kernels import Kernel
from keras_kcm.regression._solvers.cells import Cells
from keras_kcm.regression._tables.scaling import Scaling

_ROWS_AT_ONCE = 8192  # For cells, each of which sees few of them.


class Function(NamedTuple):
    """`kernel(z, centers) @ coefficients + cells(z) + intercept`, with `z = scaling(x)`."""

    kernel: Kernel
    scaling: Scaling
    centers: np.ndarray
    coefficients: np.ndarray
    intercept: np.ndarray
    cells: Cells | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        z, form = self.scaling(x), self.kernel.form(x.shape[1])
        outputs = form.expand(z, self.centers, self.coefficients) + self.intercept
        if self.cells is not None:
            cells = Cells(*map(tf.constant, self.cells))
            outputs += np.concatenate([cells(form, rows) for rows in tiles(z, _ROWS_AT_ONCE)])
        return outputs

    def require_float32(self) -> None:
        """Refuses if rounding the features to float32 moves predictions by 1% of their spread."""
        x = self.centers[:: -(-len(self.centers) // 256)] * self.scaling.scale + self.scaling.offset
        with np.errstate(over="ignore"):
            exact, rounded = self(x), self(x.astype(np.float32).astype(np.float64))
        allowed = 0.01 * exact.std(0) + 1e-6 * np.abs(exact).max(0)
        if not (np.sqrt(np.mean(np.square(rounded - exact), 0)) <= allowed).all():
            raise ValueError(
                "Rounding these features to float32 changes the predictions. Use "
                "`to_keras('float64')`, or subtract an offset from timestamps and the like."
            )
