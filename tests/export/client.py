"""A separate project that opens exports without keras_kcm or TensorFlow Probability.

Run as `python client.py FOLDER`. It reads `FOLDER/inputs.npy` and writes `FOLDER/answers.npz`.
"""

import sys
from pathlib import Path

import numpy as np


def main(folder):
    sys.modules.update(dict.fromkeys(["keras_kcm", "tensorflow_probability"]))
    import keras
    import tensorflow as tf
    import tensorflow_hub as hub
    import tf_keras

    x, answers = np.load(folder / "inputs.npy"), {}
    for name in ("plain", "mirrored", "mixed"):
        path = str(folder / name)
        loaded, layer = tf.saved_model.load(path), keras.layers.TFSMLayer(path)
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
            signature = graph.signature_def["serving_default"]
            (output,) = signature.outputs.values()
            for size in (1, 7):
                feed = {signature.inputs["pixels"].name: x[:size]}
                answers[f"{name}/session/{size}"] = session.run(output.name, feed)
        for size in (1, 7):
            (answer,) = loaded.signatures["serving_default"](pixels=tf.constant(x[:size])).values()
            answers[f"{name}/load/{size}"] = answer
            answers[f"{name}/layer/{size}"] = layer(x[:size])

    for trainable in (False, True):
        backbone = hub.KerasLayer(str(folder / "reusable"), trainable=trainable)
        answers["hub/features"] = backbone(x, training=False)
        model = tf_keras.Sequential([backbone, tf_keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        before = [weight.numpy() for weight in backbone.weights if weight.dtype.is_floating]
        model.fit(x, np.arange(len(x)), verbose=0)
        after = [weight.numpy() for weight in backbone.weights if weight.dtype.is_floating]
        answers[f"hub/moved/{trainable}"] = sum(map(np.any, map(np.not_equal, before, after)))
    np.savez(folder / "answers.npz", **{k: np.asarray(v, np.float32) for k, v in answers.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
