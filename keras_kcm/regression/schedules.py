"""How smoothing, steps and decay should change with the sample size, and the rates they earn.

From the slides of Ding, Hu, Jiang, Li, Wang and Yao, "Random Smoothing Regularization in Kernel
Gradient Descent Learning". The theorems fix orders of magnitude only, so the constants are
arguments. Schedules assume inputs of about unit extent and `step_size="auto"`.

Symbols: n is `num_rows`, D `dimension`, d `intrinsic_dimension`, m_f `smoothness` (the Sobolev
order of the truth), m `degree`, and `h = n^(-1 / (2 m_f + d))`.
"""

import dataclasses
import math

from keras_kcm._core import arguments
from keras_kcm.noise import Gaussian, Noise, Polynomial, TensorPolynomial
from keras_kcm.regression import _checks

__all__ = [
    "Schedule",
    "low_dimension",
    "low_dimension_rate",
    "mixed_smoothness",
    "mixed_smoothness_rate",
]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Values for the `SmoothedKernelRegressor` arguments of the same names."""

    noise: Noise
    num_steps: int
    weight_decay: float


def low_dimension(
    num_rows: int,
    *,
    smoothness: float,
    dimension: int,
    intrinsic_dimension: float | None = None,
    nu: float = 0.5,
    family: str = "gaussian",
    degree: float | None = None,
    decay: bool = False,
    heuristic: bool = False,
    scale_constant: float = 1.0,
    steps_constant: float = 1.0,
) -> Schedule:
    """The schedule for a Sobolev function on a set of dimension d, with a `Matern(nu=nu)` kernel.

    With `m0 = nu + D / 2`, and s and t multiplied by their constants:

    | `family`     | Theorem                                | `heuristic=True` (this library's)  |
    |--------------|----------------------------------------|------------------------------------|
    | "gaussian"   | s = h, t = h^-2(m0 + m_f)              | s = h, t = h^-(2 nu + d)           |
    | "polynomial" | s = h, t = h^-2(m0 + m) h^(2 m)        | s = h / sqrt(2 m), the same t      |
    | decay        | alpha = 1 / (n t)                      | alpha = 0.5 / t                    |

    With `decay`, the steps are `(m_f / (2 m_f + d) + 1/2) log(n) / -log(1 - alpha)`.

    Departures: Ding et al. give no formula for the adaptive degree, so the default
    `m = D / 2 + log n` is this library's. Their bound on the steps lacks the minus sign. Their
    Gaussian decay names a degree, which is read as m_f. Their decay is kept, though it is n
    times smaller than their own t implies and so regularises far less.

    >>> low_dimension(1000, smoothness=1, dimension=1).num_steps
    10000
    """
    n, m_f, d = _problem(num_rows, smoothness, dimension, intrinsic_dimension)
    nu, gaussian = arguments.positive("nu", nu), _is_gaussian(family)
    scale = arguments.positive("scale_constant", scale_constant) * n ** (-1 / (2 * m_f + d))
    if gaussian:
        if degree is not None:
            raise ValueError("Gaussian noise has no `degree`. Pass family='polynomial' with it.")
        noise: Noise = Gaussian(scale)
    else:
        m = dimension / 2 + math.log(n) if degree is None else _degree(degree, dimension / 2)
        noise = Polynomial(scale / math.sqrt(2 * m) if heuristic else scale, m)
    power = 2 * nu + (d if heuristic else dimension + 2 * m_f * gaussian)
    share = (0.5 if heuristic else 1 / n) if decay else 0.0
    return _schedule(noise, n, m_f, d, power, steps_constant, share)


def mixed_smoothness(
    num_rows: int,
    *,
    smoothness: float,
    nu: float = 0.5,
    degree: float = 1.0,
    decay: bool = False,
    scale_constant: float = 1.0,
    steps_constant: float = 1.0,
) -> Schedule:
    """A schedule for a mixed smooth function, with a `TensorMatern(nu=nu)` kernel.

    Ding et al. give the rate but no schedule, so all of this is this library's heuristic: the
    one-dimensional rule of `low_dimension` in every coordinate. That is `TensorPolynomial` noise
    with `s = h / sqrt(2 m)`, `t = h^-(2 nu + 1)` and `alpha = 0.5 / t`, for d = 1.

    >>> mixed_smoothness(1000, smoothness=1).num_steps
    100
    """
    n, m_f, d = _problem(num_rows, smoothness, 1, None)
    m, nu = _degree(degree, 0.5), arguments.positive("nu", nu)
    scale = arguments.positive("scale_constant", scale_constant) * n ** (-1 / (2 * m_f + 1))
    noise = TensorPolynomial(scale / math.sqrt(2 * m), m)
    return _schedule(noise, n, m_f, d, 2 * nu + 1, steps_constant, 0.5 if decay else 0.0)


def low_dimension_rate(
    num_rows: int,
    *,
    smoothness: float,
    dimension: int,
    intrinsic_dimension: float | None = None,
    family: str = "gaussian",
) -> float:
    """The theorems' order of the squared L2 error, `n^(-2 m_f / (2 m_f + d)) (log n)^p`.

    p is `D + 1` for "gaussian" noise and `2 m_f + 1` for "polynomial" noise of adaptive degree.
    """
    n, m_f, d = _problem(num_rows, smoothness, dimension, intrinsic_dimension)
    return _rate(n, 2 * m_f / (2 * m_f + d), dimension + 1 if _is_gaussian(family) else 2 * m_f + 1)


def mixed_smoothness_rate(
    num_rows: int, *, smoothness: float, dimension: int, nu: float = 0.5, degree: float = 1.0
) -> float:
    """Equation (6): the squared L2 error is of order `n^-a (log n)^(a (D - 1 + 1 / (2 (m0 + m))))`.

    Here `a = 2 m_f / (2 m_f + 1)`, and `m0 = nu + 1 / 2` is the order of `TensorMatern`.
    """
    n, m_f, _ = _problem(num_rows, smoothness, dimension, None)
    order = arguments.positive("nu", nu) + 0.5 + _degree(degree, 0.5)
    exponent = 2 * m_f / (2 * m_f + 1)
    return _rate(n, exponent, exponent * (dimension - 1 + 1 / (2 * order)))


def _problem(
    num_rows: int, smoothness: float, dimension: int, intrinsic_dimension: float | None
) -> tuple[int, float, float]:
    d = float(_checks.count("dimension", dimension))
    if intrinsic_dimension is not None:
        d = arguments.positive("intrinsic_dimension", intrinsic_dimension)
    if d > dimension:
        raise ValueError(f"`intrinsic_dimension` ({d:g}) cannot exceed `dimension` ({dimension}).")
    return _checks.count("num_rows", num_rows, 2), arguments.positive("smoothness", smoothness), d


def _is_gaussian(family: str) -> bool:
    if family not in ("gaussian", "polynomial"):
        raise ValueError(f"`family` must be 'gaussian' or 'polynomial', got {family!r}.")
    return family == "gaussian"


def _degree(degree: float, minimum: float) -> float:
    if arguments.positive("degree", degree) <= minimum:
        raise ValueError(f"The theorem needs a `degree` above {minimum:g}, got {degree!r}.")
    return float(degree)


def _rate(n: int, exponent: float, log_power: float) -> float:
    log_rate = log_power * math.log(math.log(n)) - exponent * math.log(n)
    return math.exp(log_rate) if log_rate < 709 else math.inf


def _schedule(
    noise: Noise, n: int, m_f: float, d: float, power: float, constant: float, share: float
) -> Schedule:
    """Stops at `t = constant h^-power`, or decays by `share / t` until that has converged."""
    log_steps = math.log(arguments.positive("steps_constant", constant))
    log_steps += power / (2 * m_f + d) * math.log(n)
    steps, alpha = math.exp(min(max(log_steps, 0), 600)), 0.0
    if share:
        alpha = share / steps
        steps = math.ceil((m_f / (2 * m_f + d) + 0.5) * math.log(n) / -math.log1p(-alpha))
    if steps > _checks.MAX_STEPS:
        raise ValueError(
            f"This schedule needs at least {steps:.1e} steps, beyond the 1e15 that float64 can "
            "resolve. Lower `steps_constant` or `nu`, or use the heuristic rule."
        )
    return Schedule(noise, round(steps), alpha)
