"""A small U-Net for road scenes, trained by Keras alone: this file does not import the package."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

CLASSES, UNLABELLED = 11, 11
EPOCHS, BATCH, CROP = 60, 8, (64, 96)


def scenes(folder):
    """The images of `folder/images`, from 0 to 1, and the masks of `folder/masks`."""
    images, masks = (
        np.array([Image.open(file) for file in sorted((Path(folder) / kind).iterdir())])
        for kind in ("images", "masks")
    )
    return images / np.float32(255), masks.astype("int32")


def build():
    def block(x, width):
        for _ in range(2):
            x = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
        return x

    x = inputs = keras.Input((None, None, 3))
    skips = []
    for width in (16, 16, 32):
        skips.append(x := block(x, width))
        x = keras.layers.MaxPooling2D()(x)
    x = block(x, 64)
    for skip in reversed(skips):
        x = keras.layers.Concatenate()([keras.layers.UpSampling2D()(x), skip])
        x = block(x, skip.shape[-1])
    return keras.Model(inputs, keras.layers.Conv2D(CLASSES, 1)(x), name="unet")


def compiled(model, optimizer="adam"):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=UNLABELLED)
    iou = keras.metrics.MeanIoU(CLASSES, "mean_iou", ignore_class=UNLABELLED, sparse_y_pred=False)
    model.compile(optimizer, loss, metrics=[iou])
    return model


def augmented(image, mask):
    """A random mirror, and a crop at a random scale."""
    size = tf.cast(tf.cast(tf.shape(mask), tf.float32) * tf.random.uniform([], 0.75, 1.5), tf.int32)
    mask = tf.image.resize(tf.cast(mask[..., None], tf.float32), size, "nearest")
    both = tf.image.random_crop(tf.concat([tf.image.resize(image, size), mask], -1), (*CROP, 4))
    both = tf.image.random_flip_left_right(both)
    return both[..., :3], tf.cast(both[..., 3], tf.int32)


def trained(folder, seed, file):
    if not Path(file).exists():
        keras.utils.set_random_seed(seed)
        x, y = scenes(Path(folder) / "train")
        data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).map(augmented)
        data = data.batch(BATCH, drop_remainder=True)
        rate = keras.optimizers.schedules.CosineDecay(0.005, EPOCHS * len(data))
        model = compiled(build(), keras.optimizers.AdamW(rate))
        model.fit(data, epochs=EPOCHS, shuffle=False, verbose=2)
        model.save(file)
    return keras.models.load_model(file)
