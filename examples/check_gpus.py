"""Checks that your GPUs give the CPU's answers. It exits with 1 if any check fails.

python examples/check_gpus.py          # on the GPUs that TensorFlow sees
python examples/check_gpus.py --cpu    # on two logical CPU devices in their place
"""

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf

import keras_kcm as kcm
from keras_kcm.noise import Compose, Flip, Shift

if "--cpu" in sys.argv:
    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    devices = ["CPU:0", "CPU:1"]
elif not (devices := [gpu.name for gpu in tf.config.list_logical_devices("GPU")]):
    sys.exit("TensorFlow sees no GPU. Install the `cuda` extra, or try the script with --cpu.")
# TF32 rounds products to 10 bits, which would hide a small fault.
tf.config.experimental.enable_tensor_float_32_execution(False)
tf.get_logger().setLevel("ERROR")  # Each check builds new models, which is not needless retracing.

x, y = np.random.default_rng(0).random((16, 12, 12, 3), np.float32), np.arange(16) % 3
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
with tf.device("CPU:0"):
    keras.utils.set_random_seed(0)
    first = kcm.applications.small(x.shape[1:], 3)
    for _ in range(30):  # Until BatchNormalization's statistics are those of `x`.
        first(x, training=True)
    start = first.get_weights()


def network(policy="float32"):
    keras.mixed_precision.set_global_policy(policy)
    base = kcm.applications.small(x.shape[1:], 3, synchronized=True)
    keras.mixed_precision.set_global_policy("float32")
    base.set_weights(start)
    return base


def with_views(xla):
    model = kcm.KCM(network(), Compose(Flip(), Shift(1)), inference_samples=6)
    model.compile(jit_compile=xla)
    return model


def views(xla=False):
    return with_views(xla).predict(x, verbose=0)


def mixup(xla=False):
    """Devices draw different numbers, so this is a mean loss. Unmixed, it would be near 0."""
    labels = np.arange(30_000) % 3
    scores = keras.layers.Dense(3, kernel_initializer=keras.initializers.Identity(8))
    model = kcm.KCM(keras.Sequential([keras.Input((3,)), scores]), mixup=1.0)
    model.compile(keras.optimizers.SGD(0.0), loss, jit_compile=xla)
    return model.fit(np.eye(3)[labels], labels, batch_size=100, verbose=0).history["loss"]


def step(xla=False, policy="float32"):
    """What one step of training adds to the weights. Its noise is too small to matter."""
    model, optimizer = kcm.KCM(network(policy), 1e-6), keras.optimizers.SGD(0.1)
    if policy == "mixed_float16":  # The default scale may overflow at first, and skip the step.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=128.0)
    model.compile(optimizer, loss, jit_compile=xla)
    model.fit(x, y, batch_size=len(x), verbose=0)
    return np.concatenate(
        [(a - b).ravel() for a, b in zip(model.base.get_weights(), start, strict=True)]
    )


def attack():
    """What it adds to the loss. The pixels could differ wherever a gradient is near 0."""
    model = with_views(False)
    attacked = kcm.robustness.fgsm(model, x, y, 0.01, verbose=False)
    return loss(y, model(attacked)) - loss(y, model(x))


def export():
    """Made on the device, and served on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        with_views(False).export(f"{folder}/model", verbose=False)
        with tf.device("CPU:0"):
            loaded = tf.saved_model.load(f"{folder}/model")
            return loaded.serve(x)


def check(name, scope, on_the_device, on_the_cpu, tolerance):
    with tf.device("CPU:0"):
        expected = np.asarray(on_the_cpu())
    try:
        with scope:
            error = np.linalg.norm(np.asarray(on_the_device()) - expected) / np.linalg.norm(
                expected
            )
        outcome = f"differs by {error:.1e} of the CPU's answer, and may by {tolerance:.0e}"
    except Exception as failure:  # The other checks may still tell something.
        error, outcome = np.inf, f"raised {type(failure).__name__}: {failure}"
    print(f"{'ok' if error <= tolerance else 'FAILED':7}{name}: {outcome}", flush=True)
    return error <= tolerance


def one():
    return tf.device(devices[-1])


# As in Keras's default, one device compiles with XLA, and replicas do not.
replicas = tf.distribute.MirroredStrategy(devices).scope()
passed = [
    check("views", one(), lambda: views(xla=True), views, 1e-3),
    check("Mixup", one(), lambda: mixup(xla=True), mixup, 5e-2),
    check("training", one(), lambda: step(xla=True), step, 2e-2),
    check("mixed precision", one(), lambda: step(True, "mixed_float16"), step, 2e-1),
    check(f"MirroredStrategy on {len(devices)} device(s)", replicas, step, step, 2e-2),
    check("attack", one(), attack, attack, 2e-2),
    check("export", one(), export, views, 1e-3),
]
sys.exit(0 if all(passed) else 1)
