import dataclasses
import math

import numpy as np
import pytest

from keras_kcm import noise
from keras_kcm.regression import Matern, SmoothedKernelRegressor, schedules
from tests.regression.reference import rmse

# With these, h = 0.1 and m0 = 2.
PROBLEM = {"num_rows": 1000, "smoothness": 1, "dimension": 3, "intrinsic_dimension": 1}


@pytest.mark.parametrize(
    ("options", "kind", "scale", "num_steps"),
    [
        ({}, noise.Gaussian, 0.1, 10**6),
        ({"heuristic": True}, noise.Gaussian, 0.1, 100),
        ({"family": "polynomial", "degree": 2}, noise.Polynomial, 0.1, 10**4),
        ({"family": "polynomial", "degree": 2, "heuristic": True}, noise.Polynomial, 0.05, 100),
        ({"scale_constant": 3, "steps_constant": 2}, noise.Gaussian, 0.3, 2 * 10**6),
    ],
)
def test_early_stopping_schedules(options, kind, scale, num_steps):
    schedule = schedules.low_dimension(**PROBLEM, **options)
    assert type(schedule.noise) is kind and schedule.noise.scale == pytest.approx(scale)
    assert (schedule.num_steps, schedule.weight_decay) == (num_steps, 0)


@pytest.mark.parametrize(("heuristic", "alpha"), [(False, 1e-9), (True, 0.005)])
def test_decay_runs_until_the_start_is_forgotten(heuristic, alpha):
    schedule = schedules.low_dimension(**PROBLEM, decay=True, heuristic=heuristic)
    assert schedule.weight_decay == pytest.approx(alpha)
    left = math.exp(schedule.num_steps * math.log1p(-alpha))
    assert left == pytest.approx(1000 ** (-5 / 6), rel=0.01)


def test_the_default_degree_adapts_and_mixed_smoothness_uses_tensor_noise():
    adaptive = schedules.low_dimension(**PROBLEM, family="polynomial").noise
    assert adaptive.degree == pytest.approx(1.5 + math.log(1000))
    mixed = schedules.mixed_smoothness(1000, smoothness=1, nu=1.5, degree=2)
    assert isinstance(mixed.noise, noise.TensorPolynomial) and mixed.num_steps == 10**4
    assert mixed.noise.scale == pytest.approx(0.05)


def test_rates():
    log = math.log(1000)
    assert schedules.low_dimension_rate(**PROBLEM) == pytest.approx(log**4 / 100)
    assert schedules.low_dimension_rate(**PROBLEM, family="polynomial") == pytest.approx(
        log**3 / 100
    )
    mixed = schedules.mixed_smoothness_rate(1000, smoothness=1, dimension=3)
    assert mixed == pytest.approx(log**1.5 / 100)


def test_following_a_schedule_lowers_the_error_as_rows_grow():
    rng, grid, errors = np.random.default_rng(0), np.linspace(0, 1, 200)[:, None], []
    for n in (40, 640):
        x = rng.uniform(size=(n, 1))
        schedule = schedules.low_dimension(n, smoothness=1, dimension=1, scale_constant=0.3)
        model = SmoothedKernelRegressor(
            Matern(1.0, 0.5), standardize=False, **dataclasses.asdict(schedule)
        )
        model.fit(x, np.abs(x[:, 0] - 0.5) + 0.2 * rng.normal(size=n))
        errors.append(rmse(model.predict(grid), np.abs(grid[:, 0] - 0.5)))
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intrinsic_dimension": 4}, "cannot exceed"),
        ({"family": "polynomial", "degree": 1.5}, "above 1.5"),
        ({"family": "laplace"}, "'gaussian' or 'polynomial'"),
        ({"degree": 2}, "no `degree`"),
        ({"dimension": 5000}, "beyond the 1e15"),
        ({"num_rows": 1}, "num_rows"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        schedules.low_dimension(**{**PROBLEM, **options})
