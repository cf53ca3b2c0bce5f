import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["NO_GCE_CHECK"] = "true"
# The tests' models are tiny, and the workers already fill the cores. Child processes inherit these.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")

import keras
import pytest
import tensorflow as tf

# Must happen before TensorFlow first touches a device.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(autouse=True, scope="module")
def _young_heap():
    """Tracing makes many objects, and a collection would walk all that earlier modules made."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def _seeded_float32():
    keras.utils.set_random_seed(0)
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(scope="session")
def mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="try every base of the zoo in every way"
    )
    parser.addoption("--forbid-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("forbid_skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped, which --forbid-skips counts as a failure.")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
