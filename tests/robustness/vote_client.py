"""Calls an exported vote without keras_kcm: `python vote_client.py EXPORT X.npy ANSWERS.npz`."""

import sys

import numpy as np


def main(path, inputs, answers):
    sys.modules.update(dict.fromkeys(["keras_kcm", "tensorflow_probability"]))
    import tensorflow as tf

    tf.random.set_seed(0)
    x, loaded = np.load(inputs), tf.saved_model.load(path)
    calls = [loaded.signatures["serving_default"](tf.constant(x))]
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.compat.v1.set_random_seed(0)
        graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
        signature = graph.signature_def["serving_default"]
        (given,) = signature.inputs.values()
        fetches = {name: output.name for name, output in signature.outputs.items()}
        calls += [session.run(fetches, {given.name: x}) for _ in range(2)]
    np.savez(answers, **{name: [call[name] for call in calls] for name in ("label", "radius")})


if __name__ == "__main__":
    main(*sys.argv[1:])
