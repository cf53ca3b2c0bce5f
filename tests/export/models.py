"""The small network, data and tools that the export tests share."""

import keras
import numpy as np
from keras import layers

import keras_kcm as kcm

RNG = np.random.default_rng(0)
IMAGES = RNG.random((7, 6, 6, 3), np.float32)
LABELS = np.arange(7) % 3
FILES = {"litert": "model.tflite", "onnx": "model.onnx"}
FORMATS = ["tf_saved_model", "reusable", *FILES]


def network(dtype=None):
    """Three logits, with Dropout, a regulariser and BatchNormalization that has moved."""
    inputs = keras.Input((6, 6, 3), name="pixels")
    x = layers.Conv2D(4, 3, kernel_regularizer=keras.regularizers.L2(0.1), dtype=dtype)(inputs)
    x = layers.BatchNormalization(momentum=0.5, name="norm", dtype=dtype)(x)
    x = layers.Dropout(0.3, dtype=dtype)(layers.ReLU(dtype=dtype)(x))
    x = layers.GlobalAveragePooling2D(name="pool", dtype=dtype)(x)
    model = keras.Model(inputs, layers.Dense(3, name="logits", dtype=dtype)(x))
    model(IMAGES, training=True)
    return model


def fit(model, x=IMAGES, y=LABELS):
    """One step of plain gradient descent. Returns the loss."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), loss, jit_compile=False)
    return model.fit(x, y, batch_size=len(x), verbose=0).history["loss"][0]


def export(model, folder, format="tf_saved_model", **options):
    """Writes into `folder`, and returns the path. `"keras"` is Keras's own SavedModel."""
    path = folder / FILES.get(format, "export")
    if format == "reusable":
        kcm.export_reusable(model, path, **options)
    elif format == "vote":
        kcm.robustness.export_vote(model, path, verbose=False, **options)
    elif format == "keras":
        model.export(str(path), verbose=False, **options)
    else:
        kcm.export_model(model, path, format, verbose=False, **options)
    return path


def run_file(path, x):
    # The oldest stack runs some tests of this folder, and has neither runtime.
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(None, {"pixels": x})[0]
    # This interpreter has no TensorFlow operations, only the built-in ones.
    (answer,) = Interpreter(str(path)).get_signature_runner()(pixels=x).values()
    return answer
