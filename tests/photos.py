"""A folder of small photographs, and a stand-in for a pretrained backbone."""

import keras
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from keras_kcm._runs.presets import Preset

NAME, SIZE = "hf://some/backbone", 12
SCALE, OFFSET = [4.0, 3.0, 2.0], [-2.0, -1.0, 0.5]


def write_photos(root, train=10, test=5):
    """Crops of two photographs, of several shapes, in two formats."""
    rng = np.random.default_rng(0)
    for name, photo in zip(("china", "flower"), load_sample_images().images, strict=True):
        for split, count in ("train", train), ("test", test):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                top, left, height, width = rng.integers([0, 0, 150, 150], [200, 400, 220, 220])
                crop = Image.fromarray(photo[top : top + height, left : left + width])
                crop.save(root / split / name / f"{index}.{'png' if index % 2 else 'jpg'}")
    return root


def backbone(size=SIZE, dropout=0.5):
    """Training mode would change its features, through Dropout and BatchNormalization."""
    rng = np.random.default_rng(1)
    x = image = keras.Input((size, size, 3))
    layers = keras.layers.Conv2D(6, 3, 2), keras.layers.BatchNormalization(), keras.layers.ReLU()
    for layer in (*layers, keras.layers.Dropout(dropout, seed=0), keras.layers.Conv2D(8, 2)):
        x = layer(x)
    model = keras.Model(image, x, name="backbone")
    weights = [rng.normal(0, 0.5, w.shape) if w.ndim > 1 else w + 0.2 for w in model.get_weights()]
    model.set_weights(weights)
    return model


def use_the_stand_in(monkeypatch, **options):
    monkeypatch.setattr(Preset, "named", lambda name: Preset(name, SIZE, SCALE, OFFSET))
    monkeypatch.setattr(Preset, "backbone", lambda _, size: backbone(size, **options))
