"""The scikit-learn estimator."""

import copy
import numbers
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
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from tqdm import tqdm

from keras_kcm._core import arguments
from keras_kcm._core.progress import say
from keras_kcm.noise.config import as_additive
from keras_kcm.regression import _checks
from keras_kcm.regression._fitted import stored
from keras_kcm.regression._fitted.calibration import Calibration
from keras_kcm.regression._fitted.deviation import Deviation
from keras_kcm.regression._fitted.fitting import (
    as_function,
    centered,
    in_given_order,
    solve,
    working,
)
from keras_kcm.regression._fitted.layer import as_model
from keras_kcm.regression._kernels.forms import tiles
from keras_kcm.regression._kernels.kernels import Kernel, Matern
from keras_kcm.regression._kernels.smoothing import smoothed
from keras_kcm.regression._selection.search import Search
from keras_kcm.regression._solvers.memory import SOLVERS, Limits, plan
from keras_kcm.regression._solvers.path import plot_paths
from keras_kcm.regression._solvers.training import Fit, Training
from keras_kcm.regression._tables.folds import MAX_HELD_OUT
from keras_kcm.regression._tables.table import Given, Table, prepare

_NOT_NUMBERS = (
    "Every cell of `X` must be a finite number. For categories and gaps, put the regressor in a "
    "Pipeline that encodes them: `skrub.tabular_pipeline(regressor)`."
)


class SmoothedKernelRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel gradient descent with random smoothing, early stopping and weight decay.

    From Ding, Hu, Jiang, Li, Wang and Yao, "Random Smoothing Regularization in Kernel Gradient
    Descent Learning". With `K_S = smoothed(kernel, noise, num_samples)` and `w = 0`, it takes
    `num_steps` steps of

        w <- (1 - weight_decay) w + step_size (y - K_S(X, X) w)

    and predicts `K_S(x, X) w`. The loop is never run, so 1e12 steps are as feasible as ten. With
    the first four arguments given and `standardize=False`, the result is that iterate.
    Otherwise an intercept makes the training rows' predictions average to their targets' mean.
    What "auto" does for the kernel, the noise and the steps is this library's, not the paper's.

    Shapes: `X` is `(n, D)` and `y` is `(n,)` or `(n, T)`. Targets share one kernel, noise and
    stopping time. Arithmetic is float64, but a large matrix is stored in float32 where the
    tolerance leaves room for that.

    Args:
        kernel: A kernel, or "auto" for a Matern kernel whose order and per-feature length
            scales maximise a marginal likelihood. It becomes a `MetricBlend` with a learned
            metric if held-out rows say so.
        noise: What `smoothed` takes, or "auto" for Gaussian noise at the scale that does best
            on held-out rows, which may be none.
        num_steps: From 0 to 1e15, or "auto" for the best of 1 to 1e12 on held-out rows. The
            final fit uses all rows.
        step_size: A number, or "auto" for the paper's `1 / (2 n max K_S(x, x))`.
        weight_decay: From 0 to below 1. Run to convergence, it is `KernelRidge` with
            `alpha = weight_decay / step_size`.
        standardize: Centre and scale features and targets. Length scales and noise are then in
            standard deviations, which leave out wild cells; predictions are in the units of `y`.
        cv: Which rows are held out: a scikit-learn splitter, a list of (train, test) indices, or
            a number of random folds. Random folds keep groups and near-copies together.
        keep_outliers: What becomes of rows whose target is wildly unlike those nearby. With `None`
            they count in the mean of the predictions but do not shape them, and `fit` warns.
            `True` fits them like any row, and `False` drops them.
        num_samples: The number of draws N of the noise, or `None` for the limit.
        solver: "eigen" or "lanczos", which are exact; "low_rank"; "local", which adds fits in
            overlapping cells to that; or "auto" to go by size.
        memory_budget: Bytes that the fit's arrays may take. A fit that cannot keep to it is
            refused before it starts.
        num_centers: The rank of "low_rank" and "local". `None` is 3,072 and 1,024, or fewer if
            the budget demands.
        tolerance: The `residual_` at which Lanczos stops. "auto" is 1e-8 for given `num_steps`;
            otherwise 3% of the held-out error, kept between 1e-5 and 5e-3.
        max_products: The most Lanczos steps; the budget may allow fewer.
        verbose: Show a progress bar once the fit has run for a few seconds.
        random_state: Fixes held-out rows, subsets, centres and draws.

    Attributes:
        kernel_, noise_, num_steps_, step_size_: What was given or chosen. `kernel_` is
            unsmoothed, and `noise_` is `None` without smoothing.
        validation_path_: A `ValidationPath`, or `None` if `num_steps` was given.
        cell_path_: That of the cells under "local", which start from the fit of low rank at
            `num_steps_`; otherwise `None`.
        centers_, dual_coef_: The rows and the weights `w` of the expansion, in fitted units.
            Under "local" the cells come on top.
        outliers_: The indices of the rows with such a target; empty if `keep_outliers=True`.
        solver_: The route taken.
        converged_: Whether the solver met its tolerance. If not, `fit` warns.
        residual_: The estimated error of the fitted values from that of the exact iterate,
            relative to `y`. It leaves out what low rank and cells approximate.
        num_products_: The Lanczos steps of the final solve.

    >>> import numpy as np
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
        cv: Any = None,
        keep_outliers: bool | None = None,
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
        self.cv = cv
        self.keep_outliers = keep_outliers
        self.num_samples = num_samples
        self.solver = solver
        self.memory_budget = memory_budget
        self.num_centers = num_centers
        self.tolerance = tolerance
        self.max_products = max_products
        self.verbose = verbose
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> "SmoothedKernelRegressor":
        """Chooses whatever is "auto", then descends on all rows.

        A `sample_weight` of k counts as k copies of its row, held out together unless the table is
        one of counts. Rows with one label in `groups` stay together, and what they share is noise.
        """
        self.__dict__.pop("_function", None)  # A failed refit must not leave half of an old model.
        with working("Reading the rows", bool(self.verbose)) as bar:
            training = self._training(bar)
            is_chosen = _checks.is_auto(self.noise)
            noise = None if is_chosen else as_additive(self.noise, "Kernel regression")
            given = self._validated(X, y, sample_weight, groups)
            held = [min(len(given.x) // 5, MAX_HELD_OUT)] if training.num_steps is None else []
            plan(training.limits, given.x.shape, given.y.shape[1], held)  # Refuses at once.
            cv = _checks.count("cv", self.cv, 2) if isinstance(self.cv, numbers.Real) else self.cv
            is_literal = not self.standardize and not self._chooses()
            table = prepare(given, cv, self.standardize, self.keep_outliers or is_literal, training)

            search = Search(training, table.rows, table.folds)
            _begin_stage(bar, "Choosing the kernel")
            kernel = copy.copy(self.kernel)
            if not isinstance(kernel, Kernel):
                kernel = search.choose_kernel(are_independent=cv is None or isinstance(cv, int))
            _begin_stage(bar, "Choosing the noise")
            self.kernel_, self.noise_ = kernel, search.choose_noise(kernel) if is_chosen else noise
            smooth = smoothed(kernel, self.noise_, training.num_samples, seed=training.seed)
            smooth = copy.copy(smooth).frozen(given.x.shape[1])

            _begin_stage(bar, "Solving")
            self.solver_, fit = solve(
                training, smooth, table.rows, table.folds, training.num_steps is None
            )
            function = as_function(fit, smooth, table)
            counted = given.weights * ((table.position >= 0) | (self.keep_outliers is None))
            if not is_literal:
                function = centered(function, given.x, given.y, counted)
            intercept, unit, _ = table.y_scaling
            calibration = Calibration(
                training.settings(),
                smooth,
                table.rows,
                table.folds,
                intercept,
                unit,
                search.optimism,
                shift=(function.intercept - intercept) / unit,
                suspects=counted[table.outliers].sum() / counted.sum(),
            )
            self._deviation: Deviation | Calibration | None = (
                calibration.finish(fit) if fit.folds else calibration
            )
            self._record(fit, table, given.weights)
            self._function = function
        if len(self.outliers_):
            self._announce_outliers(given)
        if not self.converged_:
            warnings.warn(
                f"The solver stopped short of its tolerance after {self.num_products_} products, "
                f"at {self.num_steps_:,} steps with residual {self.residual_:.1e}. Raise "
                "`max_products`, `memory_budget` or `tolerance`, or give fewer `num_steps`.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def predict(
        self, X: ArrayLike, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Returns float64 predictions, `(n,)` or `(n, T)` like `y`, a block at a time.

        With `return_std`, also the standard deviation of a new observation about each. It follows
        the size of held-out errors at similar rows, so that 1.645 of them cover 90%. If `num_steps`
        was given, the first such call may have to fit the folds.
        """
        check_is_fitted(self)
        x = self._features(X, reset=False)
        shape = len(x), *self.dual_coef_.shape[1:]
        mean = self._function(x)
        if not return_std:
            return mean.reshape(shape)
        deviation, form = self._calibrated(), self._function.kernel.form(x.shape[1])
        parts = zip(tiles(self._function.scaling(x)), tiles(mean), strict=True)
        return mean.reshape(shape), np.concatenate(
            [deviation(form, *part) for part in parts]
        ).reshape(shape)

    def to_keras(self, dtype: str = "float64", return_std: bool = False) -> keras.Model:
        """Returns a frozen Keras model from raw features to what `predict` returns.

        `dtype`, "float64" or "float32", is that of its input and output; it computes in float64.
        "float32" is refused for features that need more digits. The model contains training rows.
        """
        check_is_fitted(self)
        if arguments.choice("dtype", dtype, ("float32", "float64")) == "float32":
            self._function.require_float32()
        num_targets = self.dual_coef_.shape[1] if self.dual_coef_.ndim == 2 else None
        deviation = self._calibrated() if return_std else None
        return as_model(self._function, deviation, num_targets, dtype)

    def plot_validation_path(self, ax: Axes | None = None) -> Axes:
        """Draws held-out error against stopping time and returns the Matplotlib axes."""
        check_is_fitted(self)
        if self.validation_path_ is None:
            raise ValueError("There is no validation path. Fit with num_steps='auto' to get one.")
        unit = " (standard deviations)" if self.standardize else ""
        return plot_paths(self.validation_path_, self.num_steps_, self.cell_path_, unit, ax)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_function")

    def __getstate__(self) -> dict[str, Any]:
        return stored.packed(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored.unpacked(state))

    def _announce_outliers(self, given: Given) -> None:
        rows = f"{len(self.outliers_):,} row(s) whose target is wildly unlike those nearby"
        if self.keep_outliers is not None:
            say(f"Left out {rows}. `outliers_` lists them.", bool(self.verbose))
            return
        others = given.weights.copy()
        others[self.outliers_] = 0
        before, after = (np.average(given.y, 0, each) for each in (others, given.weights))
        moves = ", ".join(f"from {a:.4g} to {b:.4g}" for a, b in zip(before, after, strict=True))
        warnings.warn(
            f"Found {rows}, listed in `outliers_`. They move the mean {moves}, and every "
            "prediction with it. If they are errors, pass `keep_outliers=False`. To fit them as "
            "they are, pass True.",
            stacklevel=3,
        )

    def _chooses(self) -> bool:
        return any(map(_checks.is_auto, (self.kernel, self.noise, self.num_steps)))

    def _calibrated(self) -> Deviation:
        if self._deviation is None:
            raise ValueError(
                "This regressor was stored without held-out errors. Fit it again for `return_std`."
            )
        if isinstance(self._deviation, Calibration):
            self._deviation = self._deviation.run(bool(self.verbose))
        return self._deviation

    def _training(self, bar: tqdm) -> Training:
        """Validates the constructor's arguments."""

        def given(name: str, check: Callable[..., float], *bounds: int) -> Any:
            value = getattr(self, name)
            return None if _checks.is_auto(value) else check(name, value, *bounds)

        arguments.choice("solver", self.solver, SOLVERS)
        arguments.boolean("standardize", self.standardize)
        if self.keep_outliers is not None:
            arguments.boolean("keep_outliers", self.keep_outliers)
        # Whatever "auto" picks can be smoothed if and only if these stand-ins can.
        kernel: Any = Matern() if _checks.is_auto(self.kernel) else self.kernel
        smoothed(kernel, None if _checks.is_auto(self.noise) else self.noise, self.num_samples)
        limits = Limits(
            self.solver,
            arguments.positive("memory_budget", self.memory_budget),
            _checks.count("max_products", self.max_products),
            None if self.num_centers is None else _checks.count("num_centers", self.num_centers),
            prefers_exact=not _checks.is_auto(self.num_steps),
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

    def _features(self, X: ArrayLike, reset: bool) -> np.ndarray:
        _checks.no_times("X", X)
        try:
            x = validate_data(self, X, dtype=np.float64, ensure_all_finite=False, reset=reset)
        except (ValueError, np.exceptions.DTypePromotionError) as error:
            if "could not" not in str(error):
                raise
            raise ValueError(f"{error}. {_NOT_NUMBERS}") from error
        if not np.isfinite(x).all():
            raise ValueError(f"`X` contains NaN or infinity. {_NOT_NUMBERS}")
        return x

    def _validated(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, groups: ArrayLike | None
    ) -> Given:
        _checks.no_times("y", y)
        targets = validate_data(self, y=y, multi_output=True, y_numeric=True)
        x = self._features(X, reset=True)
        check_consistent_length(x, targets)
        if len(x) < 2 and self._chooses():
            raise ValueError(
                "Nothing can be chosen from 1 sample. Pass more rows, or give `kernel`, `noise` "
                "and `num_steps`."
            )
        if hasattr(targets, "toarray"):
            raise TypeError("Sparse `y` is not supported. Pass `y.toarray()`.")
        self._target_shape = targets.shape[1:]
        y = _checks.finite_array("y", targets).reshape(len(x), -1)
        return Given(x, y, _checks.sample_weight(weights, len(x)), _checks.groups(groups, len(x)))

    def _record(self, fit: Fit, table: Table, weights: np.ndarray) -> None:
        if self.solver_ in ("eigen", "lanczos"):
            fit = in_given_order(fit, table, weights)
        # In thousands of dimensions K_S(0) can underflow. Predictions never use this factor.
        with np.errstate(over="ignore", invalid="ignore"):
            unit = np.exp(-fit.descent.log_scale)
            self.dual_coef_ = (fit.weights * unit).reshape(-1, *self._target_shape)
        automatic = _checks.is_auto(self.step_size)
        self.step_size_ = float(fit.descent.step_size * unit if automatic else self.step_size)
        self.centers_, self.num_products_ = fit.centers, fit.num_products
        self.num_steps_, self.validation_path_ = fit.stop.num_steps, fit.stop.path
        self.converged_, self.residual_ = fit.stop.converged, fit.stop.residual
        self.cell_path_ = fit.local.path if fit.local else None
        self.outliers_ = table.outliers


def _begin_stage(bar: tqdm, name: str) -> None:
    bar.set_description(name, refresh=False)
    bar.set_postfix_str("", refresh=False)
    bar.update()
