"""Train with and without noise, then attack and certify both models."""

import keras
from sklearn.datasets import load_digits

import keras_kcm as kcm
from keras_kcm.robustness import accuracy, certify, fgsm, pgd

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x_train, y_train, x_test, y_test = x[:1400] / 16, y[:1400], x[1400:] / 16, y[1400:]

for name, noise in (("plain", None), ("smoothed", 0.25)):
    base = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
    )
    model = kcm.KCM(base, noise, inference_samples=32)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(x_train, y_train, epochs=20, batch_size=64, verbose=0)

    print(f"{name}: clean {accuracy(model, x_test, y_test):.3f}")
    for attack in (fgsm, pgd):
        x_adv = attack(model, x_test, y_test, epsilon=0.1, clip=(0, 1), seed=0)
        print(f"  {attack.__name__} at 0.1: {accuracy(model, x_adv, y_test):.3f}")

    # The certificate is for the base's majority vote under this noise.
    certificate = certify(model, x_test, noise=0.25, num_samples=1000, seed=0)
    print(f"  certified at L2 radius 0.25: {certificate.accuracy(y_test, 0.25):.3f}")
