"""The scikit-learn estimator."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm import tqdm

from keras_kcm._core import arguments
from keras_kcm._core.progress import progress
from keras_kcm.noise.config import as_additive
from keras_kcm.regression import _checks
from keras_kcm.regression._folds import held_out_folds, row_groups
from keras_kcm.regression._kernels import Kernel, Matern
from keras_kcm.regression._layer import KernelExpansion
from keras_kcm.regression._likelihood import likely_kernels
from keras_kcm.regression._memory import SOLVERS, Limits, plan
from keras_kcm.regression._search import Search
from keras_kcm.regression._smoothing import smoothed
from keras_kcm.regression._training import Fit, Training


class SmoothedKernelRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel gradient descent with random smoothing, early stopping and weight decay.

    From Ding, Hu, Jiang, Li, Wang and Yao, "Random Smoothing Regularization in Kernel Gradient
    Descent Learning". With `K_S = smoothed(kernel, noise, num_samples)` and `w = 0`, it takes
    `num_steps` steps of

        w <- (1 - weight_decay) w + step_size (y - K_S(X, X) w)

    and predicts `K_S(x, X) w`. The loop is never run, so 1e12 steps are as feasible as ten. With
    the first four arguments given and `standardize=False`, the result is that iterate. What
    "auto" does for the kernel, the noise and the steps is this library's, not the paper's.

    Shapes: `X` is `(n, D)` and `y` is `(n,)` or `(n, T)`. Targets share one kernel, noise and
    stopping time. Arithmetic is float64, but a large matrix is stored in float32 where the
    tolerance leaves room for that.

    Args:
        kernel: A kernel, or "auto" for a Matern kernel whose order and per-feature length
            scales maximise a marginal likelihood.
        noise: What `smoothed` takes, or "auto" for Gaussian noise at the scale that does best
            on held-out rows, which may be none.
        num_steps: From 0 to 1e15, or "auto" for the best of 1 to 1e12 on held-out rows. The
            final fit uses all rows.
        step_size: A number, or "auto" for the paper's `1 / (2 n max K_S(x, x))`.
        weight_decay: From 0 to below 1. Run to convergence, it is `KernelRidge` with
            `alpha = weight_decay / step_size`.
        standardize: Centre and scale features and targets. Length scales and noise are then in
            standard deviations; predictions are always in the units of `y`.
        num_samples: The number of draws N of the noise, or `None` for the limit.
        solver: "eigen", "lanczos", "low_rank" (an approximation), or "auto" to go by size.
        memory_budget: Bytes that the fit's arrays may take. A fit that cannot keep to it is
            refused before it starts.
        num_centers: The rank of "low_rank". `None` is 3,072, or fewer if the budget demands.
        tolerance: The `residual_` at which Lanczos stops. "auto" is 1e-8 for given `num_steps`;
            otherwise 3% of the held-out error, kept between 1e-5 and 5e-3.
        max_products: The most Lanczos steps; the budget may allow fewer.
        verbose: Show a progress bar once the fit has run for a few seconds.
        random_state: Fixes held-out rows, subsets, centres and draws.

    Attributes:
        kernel_, noise_, num_steps_, step_size_: What was given or chosen. `kernel_` is
            unsmoothed, and `noise_` is `None` without smoothing.
        validation_path_: A `ValidationPath`, or `None` if `num_steps` was given.
        centers_, dual_coef_: The rows and the weights `w` of the expansion, in fitted units.
        solver_: The route taken.
        converged_: Whether the solver met its tolerance. If not, `fit` warns.
        residual_: The estimated error of the fitted values from that of the exact iterate,
            relative to `y`. It leaves out the error of the low-rank approximation.
        num_products_: The Lanczos steps of the final solve.

    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> regressor = SmoothedKernelRegressor().fit(x, np.sin(x[:, 0]))
    >>> regressor.predict([[np.pi / 2]]).round(2)
    array([1.])
    """

    def __init__(
        self,
        kernel: Kernel | str = "auto",
        noise: Any = "auto",
        num_steps: float | str = "auto",
        step_size: float | str = "auto",
        weight_decay: float = 0.0,
        standardize: bool = True,
        *,
        num_samples: int | None = None,
        solver: str = "auto",
        memory_budget: float = 4 * 2**30,
        num_centers: int | None = None,
        tolerance: float | str = "auto",
        max_products: int = 2000,
        verbose: bool = True,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.kernel = kernel
        self.noise = noise
        self.num_steps = num_steps
        self.step_size = step_size
        self.weight_decay = weight_decay
        self.standardize = standardize
        self.num_samples = num_samples
        self.solver = solver
        self.memory_budget = memory_budget
        self.num_centers = num_centers
        self.tolerance = tolerance
        self.max_products = max_products
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> "SmoothedKernelRegressor":
        """Chooses whatever is "auto", then descends on all rows."""
        self.__dict__.pop("_weights", None)  # A failed refit must not leave half of an old model.
        with progress(None, "Fitting", " passes", bool(self.verbose)) as bar:
            training = self._training(bar)
            is_chosen = _checks.is_auto(self.noise)
            noise = None if is_chosen else as_additive(self.noise, "Kernel regression")
            x, y = self._prepare(X, y)
            rng = np.random.default_rng(training.seed)
            groups = row_groups(x, y)
            folds = held_out_folds(groups, rng) if training.num_steps is None else []
            route = plan(training.limits, x.shape, y.shape[1], list(map(len, folds)))

            kernel, search = self.kernel, Search(training, x, y, groups)
            if not isinstance(kernel, Kernel):
                _begin_stage(bar, "Fitting length scales")
                distinct = np.unique(groups, return_index=True)[1]
                kernel = search.choose_kernel(likely_kernels(x[distinct], y[distinct], rng, bar))
            _begin_stage(bar, "Choosing the noise")
            if is_chosen:
                noise = search.choose_noise(kernel)

            _begin_stage(bar, f"Solving ({route.solver})")
            self.kernel_, self.noise_, self.solver_ = kernel, noise, route.solver
            smooth = smoothed(kernel, noise, training.num_samples, seed=training.seed)
            self._smoothed = smooth.frozen(x.shape[1])
            self._record(training.run(self._smoothed.form(x.shape[1]), x, y, folds, route))
        if not self.converged_:
            warnings.warn(
                f"The solver stopped short of its tolerance after {self.num_products_} products, "
                f"at {self.num_steps_:,} steps with residual {self.residual_:.1e}. Raise "
                "`max_products`, `memory_budget` or `tolerance`, or give fewer `num_steps`.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns float64 predictions, `(n,)` or `(n, T)` like `y`, a block at a time."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        form = self._smoothed.form(x.shape[1])
        outputs = form.expand((x - self._offset) / self._scale, self.centers_, self._weights)
        return (outputs + self._intercept).reshape(len(x), *self.dual_coef_.shape[1:])

    def to_keras(self, dtype: str = "float64") -> keras.Model:
        """Returns a frozen Keras model from raw features to what `predict` returns.

        `dtype`, "float64" or "float32", is that of its input and output; it computes in float64.
        Keras's own `predict` rounds arrays to float32 first, and calling the model does not.
        The model contains `centers_`, which are training rows.
        """
        check_is_fitted(self)
        arguments.choice("dtype", dtype, ("float32", "float64"))
        num_targets = self.dual_coef_.shape[1] if self.dual_coef_.ndim == 2 else None
        layer = KernelExpansion(self._smoothed, len(self.centers_), num_targets, dtype=dtype)
        inputs = keras.Input((self.n_features_in_,), dtype=dtype, name="features")
        model = keras.Model(inputs, layer(inputs), name="kernel_regressor")
        layer.set_weights(
            [self._offset, self._scale, self.centers_, self._weights, self._intercept]
        )
        model(self._offset[None])  # Keras refuses to export a model to ONNX until it has run.
        return model

    def plot_validation_path(self, ax: Axes | None = None) -> Axes:
        """Draws held-out error against stopping time and returns the Matplotlib axes."""
        check_is_fitted(self)
        path = self.validation_path_
        if path is None:
            raise ValueError("There is no validation path. Fit with num_steps='auto' to get one.")
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        (line,) = ax.semilogx(path.num_steps, path.rmse, marker=".")
        label = f"chosen: {self.num_steps_:.2g} steps"
        ax.axvline(self.num_steps_, color=line.get_color(), linestyle="--", label=label)
        unit = " (standard deviations)" if self.standardize else ""
        ax.set(xlabel="Gradient steps", ylabel=f"Held-out RMSE{unit}")
        ax.legend()
        return ax

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_weights")

    def _training(self, bar: tqdm) -> Training:
        """Validates the constructor's arguments."""

        def given(name: str, check: Callable[..., float], *bounds: int) -> Any:
            value = getattr(self, name)
            return None if _checks.is_auto(value) else check(name, value, *bounds)

        arguments.choice("solver", self.solver, SOLVERS)
        arguments.boolean("standardize", self.standardize)
        # Whatever "auto" picks can be smoothed if and only if these stand-ins can.
        kernel: Any = Matern() if _checks.is_auto(self.kernel) else self.kernel
        smoothed(kernel, None if _checks.is_auto(self.noise) else self.noise, self.num_samples)
        limits = Limits(
            self.solver,
            arguments.positive("memory_budget", self.memory_budget),
            _checks.count("max_products", self.max_products),
            None if self.num_centers is None else _checks.count("num_centers", self.num_centers),
        )
        return Training(
            num_steps=given("num_steps", _checks.count, 0),
            step_size=given("step_size", arguments.positive),
            weight_decay=_checks.decay(self.weight_decay),
            num_samples=self.num_samples,
            tolerance=given("tolerance", arguments.positive),
            limits=limits,
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            progress=bar,
        )

    def _prepare(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Validates the data and returns it in fitted units, with targets in columns."""
        x, targets = validate_data(
            self, X, y, dtype=np.float64, order="C", multi_output=True, y_numeric=True
        )
        if len(x) < 2 and any(map(_checks.is_auto, (self.kernel, self.noise, self.num_steps))):
            raise ValueError(
                "Nothing can be chosen from 1 sample. Pass more rows, or give `kernel`, `noise` "
                "and `num_steps`."
            )
        if hasattr(targets, "toarray"):
            raise TypeError("Sparse `y` is not supported. Pass `y.toarray()`.")
        self._target_shape = targets.shape[1:]
        y = np.ascontiguousarray(_checks.finite_array("y", targets).reshape(len(x), -1))
        x, self._offset, self._scale = _standardize(x, self.standardize)
        y, self._intercept, self._target_scale = _standardize(y, self.standardize)
        return x, y

    def _record(self, fit: Fit) -> None:
        # In thousands of dimensions K_S(0) can underflow. Predictions never use this factor.
        with np.errstate(over="ignore", invalid="ignore"):
            unit = np.exp(-fit.descent.log_scale)
            self.dual_coef_ = (fit.weights * unit).reshape(-1, *self._target_shape)
        automatic = _checks.is_auto(self.step_size)
        self.step_size_ = float(fit.descent.step_size * unit if automatic else self.step_size)
        self.centers_, self.num_products_ = fit.centers, fit.num_products
        self.num_steps_, self.validation_path_ = fit.stop.num_steps, fit.stop.path
        self.converged_, self.residual_ = fit.stop.converged, fit.stop.residual
        self._weights = fit.weights * self._target_scale


def _begin_stage(bar: tqdm, name: str) -> None:
    bar.set_description(name, refresh=False)
    bar.set_postfix_str("", refresh=False)
    bar.update()


def _standardize(table: np.ndarray, enabled: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a new table, the offsets and the scales. Constant columns become exactly 0."""
    if not enabled:
        return table.copy(), np.zeros(table.shape[1]), np.ones(table.shape[1])
    size = np.abs(table).max(0)
    constant = np.ptp(table, axis=0) <= 4 * np.finfo(np.float64).eps * size
    size[size == 0] = 1
    unit = table / size  # Its squares can neither overflow nor vanish.
    offset = np.where(constant, table[0], size * unit.mean(0))
    scale = np.where(constant, 1, size * unit.std(0))
    return np.where(constant, 0, (table - offset) / scale), offset, scale
