"""Theorems 1 to 3 of Kim et al. (2021), evaluated for one network, sample and noise."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
from scipy import special

from keras_kcm._adapters.examples import Examples
from keras_kcm._adapters.unwrap import base_and_input_noise
from keras_kcm._core import arguments
from keras_kcm.bounds.estimate import Estimate, mean_of
from keras_kcm.bounds.relu_network import weight_matrices
from keras_kcm.layers import CutMix
from keras_kcm.noise import Gaussian
from keras_kcm.noise.config import as_additive

_MOMENT_VALUES = 2**20


@dataclasses.dataclass(frozen=True)
class RiskBounds:
    """The quantities in the paper's bounds. They are for comparing networks, not a guarantee.

    Theorem 1 bounds the excess risk by `complexity_term + confidence_term + O(bandwidth)`, and
    Theorem 3 adds `O(mixup_weight)`. The paper gives no constant for the two orders, nor for the
    inequality behind `complexity` and `smoothed_complexity`. None is supplied, nor any total.

    Attributes:
        spectral_norms: r_s, the largest singular value of each matrix.
        ranks: The rank of each matrix, m_s squared.
        num_weights: d_w, the number of entries in the matrices.
        num_examples: n.
        input_norm: B_x, the largest Euclidean norm of an example.
        bandwidth: h, the noise's scale: the largest if there are several, and 1 if it has none.
        noise_moment: c_K, the mean Euclidean norm of a draw divided by h. It is exact for Gaussian
            noise of one scale, and otherwise a Monte Carlo estimate.
        smoothed_input_norm: B* = 3 h c_K + B_x.
        complexity: G, the order of the Rademacher complexity without smoothing.
        smoothed_complexity: (B* / B_x) G, the order of it with smoothing (Theorem 2).
        loss_bound: B, the largest value of the loss.
        complexity_term: 4 L_phi times `smoothed_complexity`, with the same unknown constant.
        confidence_term: 6 B sqrt(log(4 / eta) / (2 n)), which has no unknown constant.
        mixup_weight: lambda_n, the mean share of the partner; 0 without Mixup.
        biases_folded: Whether biases were folded into the matrices and a 1 appended to `x`.
    """

    spectral_norms: tuple[float, ...]
    ranks: tuple[int, ...]
    num_weights: int
    num_examples: int
    input_norm: float
    bandwidth: float
    noise_moment: Estimate
    smoothed_input_norm: float
    complexity: float
    smoothed_complexity: float
    loss_bound: float
    complexity_term: float
    confidence_term: float
    mixup_weight: float
    biases_folded: bool


def risk_bounds(
    model: Any,
    x: Any,
    *,
    noise: Any = None,
    mixup: float | None = None,
    loss_lipschitz: float = 1.0,
    loss_bound: float | None = None,
    failure_probability: float = 0.05,
    seed: int = 0,
) -> RiskBounds:
    """Evaluates the paper's bounds for the class of networks with this one's spectral norms.

    With `L + 1` matrices,

        G = B_x prod(r_s) sqrt(d_w log(A) / n),
        A = (L + 1) sqrt(n) max(r_s m_s) / (sqrt(d_w) min(r_s)).

    The logarithm is not positive if there are too few examples for the number of weights; `G` and
    what follows from it are then NaN, with a warning.

    Args:
        model: Dense and ReLU layers that end in one linear output, or a `KCM` of them.
        x: The training inputs, shape `(n, ...)`.
        noise: Symmetric noise. Default: the model's own, if it has any.
        mixup: The alpha of Mixup's Beta distribution. Default: the model's own, if it has any.
        loss_lipschitz: L_phi. It is 1 for the hinge and logistic losses.
        loss_bound: B. Default: `1 + L_phi prod(r_s) (B_x + h c_K)`, which bounds a loss that is at
            most 1 at a margin of zero, as those two are.
        failure_probability: eta.
        seed: Fixes the draws that estimate c_K.
    """
    arguments.failure_probability(failure_probability)
    for name, value in (("loss_lipschitz", loss_lipschitz), ("loss_bound", loss_bound)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"`{name}` must be positive and finite, got {value!r}.")
    mixup_weight = _mixup_weight(model, mixup)
    model, noise = base_and_input_noise(model, noise)
    noise = as_additive(noise, "The bound")
    matrices, folded = weight_matrices(model)
    examples = Examples(x)
    n, width = examples.rows.shape
    if width + folded != len(matrices[0]):
        raise ValueError(f"The network takes {len(matrices[0]) - folded} features, got {width}.")

    norms = tuple(float(np.linalg.norm(matrix, 2)) for matrix in matrices)
    ranks = tuple(int(np.linalg.matrix_rank(matrix)) for matrix in matrices)
    num_weights = sum(matrix.size for matrix in matrices)
    input_norm = math.sqrt(np.square(examples.rows, dtype=np.float64).sum(axis=1).max() + folded)
    bandwidth, moment = _noise_moment(noise, examples.shapes[0], seed)
    smoothed_norm = 3 * bandwidth * moment.value + input_norm
    per_unit_norm = _complexity_per_unit_norm(norms, ranks, num_weights, n)
    if loss_bound is None:
        largest_output = math.prod(norms) * (input_norm + bandwidth * moment.value)
        loss_bound = 1 + loss_lipschitz * largest_output
    return RiskBounds(
        spectral_norms=norms,
        ranks=ranks,
        num_weights=num_weights,
        num_examples=n,
        input_norm=input_norm,
        bandwidth=bandwidth,
        noise_moment=moment,
        smoothed_input_norm=smoothed_norm,
        complexity=input_norm * per_unit_norm,
        smoothed_complexity=smoothed_norm * per_unit_norm,
        loss_bound=loss_bound,
        complexity_term=4 * loss_lipschitz * smoothed_norm * per_unit_norm,
        confidence_term=6 * loss_bound * math.sqrt(math.log(4 / failure_probability) / (2 * n)),
        mixup_weight=mixup_weight,
        biases_folded=folded,
    )


def _complexity_per_unit_norm(
    norms: tuple[float, ...], ranks: tuple[int, ...], num_weights: int, n: int
) -> float:
    if min(norms) == 0:
        return 0.0
    widest = max(norm * math.sqrt(rank) for norm, rank in zip(norms, ranks, strict=True))
    ratio = len(norms) * math.sqrt(n / num_weights) * widest / min(norms)
    if ratio <= 1:
        warnings.warn(
            f"G is undefined for {n} examples and {num_weights} weights: its logarithm is not "
            f"positive. It needs more than {n / ratio**2:.0f} examples.",
            stacklevel=3,
        )
        return math.nan
    return math.prod(norms) * math.sqrt(num_weights * math.log(ratio) / n)


def _noise_moment(noise: Any, shape: tuple[int, ...], seed: int) -> tuple[float, Estimate]:
    """The bandwidth h, and the mean norm of a draw in units of h."""
    if noise is None:
        return 0.0, Estimate(0.0, 0.0)
    if not noise.symmetric:
        raise ValueError(
            f"Theorem 2 assumes symmetric noise, and {noise!r} is not known to be. Use one of the "
            "symmetric classes in `kcm.noise`."
        )
    scale: Any = getattr(noise, "scale", None)
    bandwidth, width = 1.0 if scale is None else float(np.max(scale)), math.prod(shape)
    if type(noise) is Gaussian and np.min(scale) == bandwidth:
        return bandwidth, Estimate(math.sqrt(2) * float(special.poch(width / 2, 0.5)), 0.0)
    draws = np.asarray(noise.sample((max(_MOMENT_VALUES // width, 64), *shape), seed=seed))
    lengths = np.linalg.norm(draws.reshape(len(draws), -1).astype(np.float64), axis=1)
    return bandwidth, mean_of(lengths / bandwidth)


def _mixup_weight(model: Any, alpha: float | None) -> float:
    """The mean of `min(lambda, 1 - lambda)` under Beta(alpha, alpha)."""
    probability = 1.0
    if alpha is None and (layer := getattr(model, "mixup", None)) is not None:
        if isinstance(layer, CutMix) or getattr(model.smoothed, "at", None):
            raise ValueError("The bound is for Mixup of the inputs. Pass `mixup=`, or 0 for none.")
        alpha, probability = layer.alpha, layer.probability
    if not alpha:
        return 0.0
    if not 0 < alpha < math.inf:
        raise ValueError(f"`mixup` must be a finite alpha of at least 0, got {alpha!r}.")
    return probability * float(special.betainc(alpha + 1, alpha, 0.5))
