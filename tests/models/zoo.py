"""Bases that a wrapper could get wrong: each family of layer, head, loss and input."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import keras_kcm as kcm
from keras_kcm.applications.normalization import BatchNormalization

ROWS, BATCH = 8, 4
ZOO = {}


@dataclass
class Base:
    """A model with its data. `noisy` marks the inputs that take noise, if not all do."""

    model: keras.Model
    x: object
    y: object = None
    loss: object = "mse"
    noisy: object = None
    noise: Callable = lambda scale: scale
    at: str | None = None
    options: dict = field(default_factory=dict)
    mixer: type = kcm.layers.Mixup
    fit: dict = field(default_factory=dict)


@dataclass
class Entry:
    make: Callable[[], Base]
    modes: tuple
    tolerance: float


def entry(modes=("graph", "eager", "xla"), tolerance=1e-4):
    def register(make):
        ZOO[make.__name__] = Entry(make, modes, tolerance)
        return make

    return register


NO_XLA = ("graph", "eager")


def data(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, (ROWS, *shape)).astype("float32")


def classes(count, *shape):
    return np.arange(ROWS * np.prod(shape, dtype=int)).reshape(ROWS, *shape) // 2 % count


def padded(value=0.0):
    x = data(4, 2)
    x[::2, 2:] = x[1::4, 3:] = value
    return x


def chain(shape, *steps, x=None, batch_size=None):
    """`steps` and a linear head, on real targets."""
    head = [layers.Flatten(), layers.Dense(2)]
    model = keras.Sequential([keras.Input(shape, batch_size), *steps, *head])
    return Base(model, data(*shape) if x is None else x, data(2, seed=1))


def side_by_side(shape, *steps):
    """Each step on the input itself, so that none hides another."""
    inputs = keras.Input(shape)
    joined = layers.Concatenate()([layers.Flatten()(step(inputs)) for step in steps])
    return Base(keras.Model(inputs, layers.Dense(2)(joined) * 0.2), data(*shape), data(2, seed=1))


# State


@entry()
def batch_norm():
    frozen = layers.BatchNormalization(trainable=False)
    return chain((3,), layers.Dense(4), layers.BatchNormalization(momentum=0.5), frozen)


@entry()
def other_norms():
    adapted = layers.Normalization(mean=0.3, variance=0.5)
    norms = layers.LayerNormalization(), layers.GroupNormalization(2), layers.RMSNormalization()
    return chain((4,), adapted, layers.Dense(4), *norms, layers.UnitNormalization())


@entry()
def spectral_norm():
    return chain((3,), layers.SpectralNormalization(layers.Dense(3, "tanh")))


@entry()
def stateful_rnn():
    rnn = layers.SimpleRNN(2, stateful=True, return_sequences=True)
    return chain((3, 1), rnn, batch_size=BATCH)


@entry()
def stateful_and_unbuilt():
    model = keras.Sequential([layers.SimpleRNN(2, stateful=True, unroll=True)])
    return Base(model, data(2, 1), data(2, seed=1))


@entry()
def penalties():
    dense = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
    constrained = layers.Dense(3, kernel_constraint="non_neg")
    return chain((3,), dense, layers.ActivityRegularization(l2=0.1), constrained)


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)
        self.seen = keras.metrics.Sum(name="seen")

    def call(self, x, training=False):
        if training:
            self.calls.assign_add(1.0)
        self.seen.update_state(x)
        self.add_loss(0.1 * ops.mean(x**2))
        return x * (1 + 0.1 * self.calls)


@entry()
def custom_state():
    return chain((3,), layers.Dense(3), Counting())


# Randomness


@entry()
def dropouts():
    return side_by_side(
        (4,),
        layers.Dropout(0.5),
        layers.AlphaDropout(0.3),
        layers.GaussianDropout(0.3),
        layers.GaussianNoise(0.3),
        keras.Sequential([layers.Reshape((2, 2)), layers.SpatialDropout1D(0.5)]),
        keras.Sequential([layers.Reshape((1, 2, 2)), layers.SpatialDropout2D(0.5)]),
        keras.Sequential([layers.Reshape((1, 1, 2, 2)), layers.SpatialDropout3D(0.5)]),
    )


@entry()
def dropout_at_inference():
    inputs = keras.Input((6,))
    outputs = layers.Dense(2)(layers.Dropout(0.5)(inputs, training=True))
    return Base(keras.Model(inputs, outputs), data(6), data(2, seed=1))


@entry(NO_XLA)
def global_generator():
    return chain((3,), layers.Lambda(lambda x: x + keras.random.normal(ops.shape(x)), (3,)))


@entry(NO_XLA)
def recurrent_dropout():
    rates = {"dropout": 0.3, "recurrent_dropout": 0.3}
    both_ways = layers.Bidirectional(layers.GRU(2, return_sequences=True, **rates))
    return chain((2, 2), both_ways, layers.LSTM(2, **rates))


@entry()
def recurrent_cells():
    cells = [layers.SimpleRNNCell(2, dropout=0.3), layers.GRUCell(2), layers.LSTMCell(2)]
    return chain((2, 2), layers.RNN(layers.StackedRNNCells(cells), unroll=True))


@entry(NO_XLA)
def convolutional_rnn():
    return chain((2, 3, 1), layers.ConvLSTM1D(1, 2, dropout=0.3))


@entry()
def attention():
    x = inputs = keras.Input((4, 2))
    x = layers.Masking()(x)
    x = layers.MultiHeadAttention(2, 2, dropout=0.3)(x, x)
    x = layers.GroupQueryAttention(2, 2, 1, dropout=0.3)(x, x)
    x = layers.AdditiveAttention(dropout=0.3)([layers.Attention(dropout=0.3)([x, x]), x])
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(x))
    return Base(model, padded(), data(2, seed=1))


@entry(NO_XLA)
def geometric_augmentations():
    return side_by_side(
        (6, 6, 3),
        layers.RandomFlip(),
        keras.Sequential([layers.RandomCrop(4, 4), layers.GlobalAveragePooling2D()]),
        layers.RandomRotation(0.2),
        layers.RandomTranslation(0.2, 0.2),
        layers.RandomZoom(0.2),
        layers.RandomShear(0.2, 0.2),
    )


@entry()
def colour_augmentations():
    unit = {"value_range": (0, 1)}
    return side_by_side(
        (4, 4, 3),
        layers.Pipeline([layers.RandomBrightness(0.2, **unit), layers.RandomContrast(0.2, **unit)]),
        layers.RandomGrayscale(),
        layers.RandomInvert(0.5, **unit),
        layers.RandomErasing(**unit),
    )


@entry(NO_XLA)
def augmentations_across_rows():
    return side_by_side((4, 4, 3), layers.MixUp(), layers.CutMix())


# Masks


@entry()
def masked_timesteps():
    steps = [layers.Masking(-1.0), layers.Dense(3), layers.BatchNormalization(), layers.Dense(3)]
    model = keras.Sequential([keras.Input((None, 2)), *steps])
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    return Base(model, padded(-1.0), classes(3, 4), loss)


@entry()
def masking_behind_other_layers():
    reshaped = [layers.Reshape((4, 2)), layers.Rescaling(2.0, -1.0), layers.Masking(-1.0)]
    pooled = layers.GlobalAveragePooling1D()
    return chain((8,), *reshaped, pooled, x=padded().reshape(ROWS, 8))


@entry()
def masking_within_a_wrapper():
    inner = [keras.Input((2, 2)), layers.Masking(), layers.GlobalAveragePooling1D()]
    x = data(2, 2, 2)
    x[::2, :, 1] = 0
    return chain((2, 2, 2), layers.TimeDistributed(keras.Sequential(inner)), x=x)


@entry()
def tokens_beside_a_table():
    tokens, table = keras.Input((3,), name="tokens"), keras.Input((2,), name="table")
    embedded = layers.GlobalAveragePooling1D()(layers.Embedding(4, 2, mask_zero=True)(tokens))
    model = keras.Model({"tokens": tokens, "table": table}, layers.Dense(2)(embedded + table))
    x = {"tokens": np.tile([[1, 2, 0], [3, 0, 0]], (4, 1)), "table": data(2)}
    return Base(model, x, data(2, seed=1), noisy={"tokens": False, "table": True})


@entry(NO_XLA)
def text_beside_a_table():
    word, table = keras.Input((1,), dtype="string"), keras.Input((2,))
    looked_up = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(word)
    counted = layers.TextVectorization(vocabulary=["a"], output_mode="count")(word)
    joined = layers.Concatenate()([looked_up, layers.Flatten()(counted), table])
    x = [tf.constant([["a"], ["b"]] * 4), tf.constant(data(2))]
    model = keras.Model([word, table], layers.Dense(2)(joined))
    return Base(model, x, data(2, seed=1), noisy=[False, True])


# Heads and losses


def head(units, activation, gain=1.0):
    initializer = keras.initializers.RandomNormal(stddev=gain)
    return layers.Dense(units, activation, kernel_initializer=initializer)


def with_heads(heads):
    """One output for each `(layer, labels, loss)`."""
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [layer(inputs) for layer, _, _ in heads])
    return Base(model, data(3), [y for _, y, _ in heads], [loss for _, _, loss in heads])


def heads(gain):
    one_hot, flags = np.eye(3)[classes(3)], classes(2, 3)
    by_channel = keras.Sequential([head(6, None, gain), layers.Reshape((3, 2)), layers.Softmax(1)])
    channels = np.eye(3)[classes(3, 2)].swapaxes(1, 2)
    flattened = keras.Sequential([head(1, "sigmoid", gain), layers.Flatten()])
    return [
        (head(3, "softmax", gain), classes(3), "sparse_categorical_crossentropy"),
        (head(3, "softmax", gain), one_hot, "categorical_crossentropy"),
        (head(1, "sigmoid", gain), classes(2), "binary_crossentropy"),
        (head(3, "sigmoid", gain), flags, "binary_crossentropy"),
        (head(3, None, gain), classes(3), losses.SparseCategoricalCrossentropy(True)),
        (by_channel, channels, losses.CategoricalCrossentropy(axis=1)),
        (flattened, classes(2), "binary_crossentropy"),
        # Keras uses the attached logits even where the loss does not suit the activation.
        (head(3, "softmax", gain), one_hot, "binary_crossentropy"),
        (head(3, "sigmoid", gain), one_hot, "categorical_crossentropy"),
    ]


@entry()
def mild_heads():
    return with_heads(heads(1.0))


@entry(tolerance=1e-3)
def saturated_heads():
    return with_heads([h for h in heads(300.0) if not isinstance(h[0], keras.Sequential)])


@entry()
def tensorflows_own_softmax():
    layer = keras.Sequential([head(3, None, 30.0), layers.Lambda(tf.nn.softmax, (3,))])
    return with_heads([(layer, classes(3), "sparse_categorical_crossentropy")])


LOSSES = [
    cls
    for _, cls in inspect.getmembers(losses, inspect.isclass)
    if issubclass(cls, keras.Loss) and cls is not keras.Loss
]


def head_for(cls):
    name = cls.__name__
    if name == "Circle":
        unit = keras.Sequential([head(3, None), layers.UnitNormalization()])
        return unit, classes(2), cls(gamma=2)
    if name.startswith("Sparse") or "Generalized" in name:
        return head(3, "softmax"), classes(3), cls()
    if name.startswith("Categorical") or name == "KLDivergence":
        return head(3, "softmax"), np.eye(3)[classes(3)], cls()
    if name.startswith(("Binary", "Dice", "Tversky")) or name.endswith("Hinge"):
        return head(2, "sigmoid"), classes(2, 2), cls()
    return head(2, "softplus"), 10 * data(2, seed=1), cls()


@entry()
def losses_on_classes():
    found = [head_for(cls) for cls in LOSSES if cls is not losses.CTC]
    return with_heads([h for h in found if h[1].max() <= 2])


@entry()
def losses_on_quantities():
    found = [head_for(cls) for cls in LOSSES if cls is not losses.CTC]
    return with_heads([h for h in found if h[1].max() > 2])


@entry(NO_XLA)
def ctc_loss():
    model = keras.Sequential([keras.Input((5, 2)), layers.Dense(4)])
    return Base(model, data(5, 2), 1 + classes(3, 2), losses.CTC())


def contrastive(y, embedding):
    same = ops.cast(y == ops.transpose(y), "float32")
    distance = (embedding - ops.transpose(embedding)) ** 2
    return ops.mean(same * distance + (1 - same) * ops.exp(-distance), axis=1)


@entry()
def custom_losses():
    weighted = losses.Huber(reduction="mean_with_sample_weight")
    base = with_heads(
        [
            (head(1, None), classes(2)[:, None], contrastive),
            (head(2, None), data(2), lambda y, f: ops.sqrt(ops.mean((y - f) ** 2))),
            (head(2, None), data(2), weighted),
            (head(3, None), classes(3), losses.SparseCategoricalCrossentropy(True, 2, "sum")),
        ]
    )
    base.fit["sample_weight"] = [np.linspace(0.5, 2, ROWS)] * 4
    return base


# Inputs, outputs and kinds of model


@entry()
def several_inputs_and_outputs():
    image, sequence = keras.Input((4, 4, 1), name="image"), keras.Input((4, 2), name="sequence")
    seen = layers.GlobalMaxPooling2D()(layers.Conv2D(2, 2)(image))
    heard = layers.GlobalAveragePooling1D()(layers.Masking()(sequence))
    joined = layers.Concatenate()([seen, heard])
    outputs = {"b": head(3, "softmax")(joined), "a": layers.Dense(1)(joined)}
    return Base(
        keras.Model([sequence, image], outputs),
        [padded(), data(4, 4, 1)],
        {"a": data(), "b": classes(3)},
        {"a": "mae", "b": "sparse_categorical_crossentropy"},
    )


@entry()
def fixed_batch_size():
    return chain((4,), layers.Lambda(lambda x: ops.reshape(x, (BATCH, 2, 2))), batch_size=BATCH)


class Towers(keras.Model):
    """Scores every row against every other of its batch."""

    def __init__(self):
        super().__init__()
        self.left, self.right = layers.Dense(2), layers.Dense(2)

    def call(self, x):
        return ops.softmax(self.left(x) @ ops.transpose(self.right(x)))


@entry()
def subclassed_across_rows():
    return Base(Towers(), data(3), np.arange(ROWS) % BATCH, "sparse_categorical_crossentropy")


@entry()
def operations_across_rows():
    inputs = keras.Input((3,))
    outputs = layers.Dense(2)(inputs / ops.sum(inputs, axis=0))
    return Base(keras.Model(inputs, outputs), data(3), data(2, seed=1))


class InNumPy(layers.Layer):
    def call(self, x):
        return x * float(np.round(x.numpy().max()))

    def compute_output_shape(self, shape):
        return shape


@entry(("eager",), tolerance=1e-3)
def eager_only():
    model = keras.Sequential([keras.Input((3,)), InNumPy(), head(3, "softmax", 300.0)])
    return Base(model, data(3), classes(3), "sparse_categorical_crossentropy")


@entry()
def bytes_and_class_weights():
    steps = [layers.Rescaling(1 / 255), layers.Flatten(), head(2, "softmax")]
    model = keras.Sequential([keras.Input((2, 2, 1), dtype="uint8"), *steps])
    x, weights = np.uint8(255 * data(2, 2, 1)), {"class_weight": {0: 1, 1: 3}}
    return Base(model, x, classes(2), "sparse_categorical_crossentropy", fit=weights)


@entry(tolerance=0.03)
def mixed_precision():
    narrow = {"dtype": "mixed_bfloat16"}
    return chain((3,), layers.Dense(4, "tanh", **narrow), layers.Dropout(0.3, **narrow))


@entry()
def inputs_in_an_ordered_dict():
    inputs = OrderedDict((name, keras.Input((1,), name=name)) for name in ("c", "a", "b"))
    model = keras.Model(inputs, layers.Dense(2)(layers.Concatenate()(list(inputs.values()))))
    x = OrderedDict((name, data(1, seed=ord(name))) for name in inputs)
    return Base(model, x, data(2, seed=1))


@entry()
def a_softmax_over_the_rows():
    return chain((3,), layers.Softmax(axis=-2))


@entry()
def logits_masked_with_the_least_float():
    inputs, allowed = keras.Input((2,)), np.array([True, True, False])
    logits = ops.where(allowed, layers.Dense(3)(inputs), np.finfo("float32").min)
    loss = losses.CategoricalCrossentropy(from_logits=True)
    return Base(keras.Model(inputs, logits), data(2), np.eye(3)[classes(2)], loss)


# Views, other places for the noise, and CutMix


def plain_images():
    """One colour each, so that no flip or shift changes them."""
    return np.tile(data(1, 1, 2), (1, 4, 4, 1))


@entry()
def views_and_the_fused_norm():
    steps = layers.Conv2D(2, 2), BatchNormalization(momentum=0.5), layers.Dropout(0.3)
    base = chain((4, 4, 2), *steps, x=plain_images())
    base.noise = lambda scale: kcm.noise.Compose(kcm.noise.Flip(), kcm.noise.Shift(1), scale)
    return replace(base, options={"outputs": "invariant"})


@entry()
def cut_mix():
    return replace(chain((4, 4, 2), layers.Conv2D(2, 2)), mixer=kcm.layers.CutMix)


@entry()
def at_an_embedding_with_state_before_and_after():
    embedding = layers.Embedding(4, 2, "normal", mask_zero=True)
    before = [embedding, layers.Dropout(0.3), layers.BatchNormalization(name="cut")]
    after = [layers.Dropout(0.3), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *before, *after])
    return Base(model, np.tile([[1, 2, 0], [3, 0, 0]], (4, 1)), data(2, seed=1), at="cut")


class Positions(layers.Layer):
    def call(self, tokens):
        return 0.1 * ops.arange(tokens.shape[1], dtype="float32")[None, :, None]


@entry()
def at_with_tensors_that_bypass():
    tokens, table = keras.Input((3,), dtype="int32"), keras.Input((2,))
    x = layers.Embedding(4, 2, "normal", name="cut")(tokens) + Positions()(tokens)
    x = layers.Dense(2, activity_regularizer="l2")(x)
    x = layers.GlobalAveragePooling1D()(x, mask=ops.not_equal(tokens, 0))
    side = layers.Dense(2, "tanh", activity_regularizer="l2")(table)
    model = keras.Model([tokens, table], [layers.Dense(2)(x + side), head(2, "softmax")(side)])
    x, y = [np.tile([[1, 2, 0], [3, 0, 0]], (4, 1)), data(2)], [data(2, seed=1), classes(2)]
    return Base(model, x, y, ["mse", "sparse_categorical_crossentropy"], at="cut")


def keras_hub_classifier():
    hub = pytest.importorskip("keras_hub")
    backbone = hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = hub.layers.ResNetImageConverter(image_size=(4, 4), scale=1 / 64, offset=-2.0)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    return hub.models.ResNetImageClassifier(
        backbone, 3, preprocessor, activation="softmax", compile=False
    )


@entry(NO_XLA)
def keras_hub_task():
    x = 255 * data(6, 6, 3)
    return Base(keras_hub_classifier(), x, classes(3), "sparse_categorical_crossentropy")


@entry(("graph",))
def at_in_a_keras_hub_task():
    base = keras_hub_task()
    return replace(base, at=base.model.backbone.name)


@entry()
def aligned_masks():
    """Each pixel is read alone, so that no view changes its answer."""
    steps = layers.Conv2D(3, 1), BatchNormalization(momentum=0.5), layers.Softmax()
    model = keras.Sequential([keras.Input((None, None, 2)), *steps])
    views = kcm.noise.Flip(axes=(1, 2)), kcm.noise.Rotate90()
    base = Base(model, data(4, 4, 2), classes(3, 4, 4), "sparse_categorical_crossentropy")
    served = kcm.noise.Compose(*views, kcm.noise.Shift(1))
    options = {"outputs": "aligned", "inference_noise": served}
    return replace(base, noise=lambda scale: kcm.noise.Compose(*views, scale), options=options)


@entry(NO_XLA)
def a_series_with_an_early_exit():
    base = chain((4, 2), layers.Conv1D(2, 2), x=plain_images()[:, 0])
    base.y, base.loss = classes(2), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    base.noise = lambda scale: kcm.noise.Compose(kcm.noise.Shift(1, axes=1), scale)
    return replace(base, options={"early_exit": 0.55})


def in_each_rank(*names):
    return {f"{name}{rank}D": (4,) * rank + (2,) for name in names for rank in (1, 2, 3)}


def named(names, shape):
    return dict.fromkeys(names.split(), shape)


# Layers without state or randomness, with the shape of an example. `test_rows.py` runs each.
STATELESS = {
    **in_each_rank("AdaptiveAveragePooling", "AdaptiveMaxPooling", "AveragePooling", "Conv"),
    **in_each_rank("Cropping", "GlobalAveragePooling", "GlobalMaxPooling", "MaxPooling"),
    **in_each_rank("UpSampling", "ZeroPadding"),
    **named("Conv1DTranspose DepthwiseConv1D Permute SeparableConv1D", (4, 2)),
    **named("Conv2DTranspose CenterCrop DepthwiseConv2D Resizing SeparableConv2D", (4, 4, 2)),
    **named("AutoContrast ContrastLimitedAdaptiveHistogramEqualization Equalization", (8, 8, 3)),
    **named("Activation Discretization ELU Identity LeakyReLU PReLU ReLU RepeatVector", (3,)),
    **named("Add Average Dot Maximum Minimum Multiply Subtract", [(3,), (3,)]),
    "Conv3DTranspose": (2, 2, 2, 1),
    "MaxNumBoundingBoxes": (4, 4, 3),
    "MelSpectrogram": (64,),
    "STFTSpectrogram": (64, 1),
    "TernaryDense": (3,),
}

# Layers that are nowhere above, and why they need not be.
EXCUSED = {
    "It takes indices, which get no noise, as Embedding and StringLookup do": """
        CategoryEncoding HashedCrossing Hashing IntegerLookup ReversibleEmbedding
    """,
    "It is ConvLSTM1D with more axes": "ConvLSTM2D ConvLSTM3D",
    "It draws from its seed generator as the augmentations above do, which a test checks": """
        AugMix Mosaic RandAugment RandomColorDegeneration RandomColorJitter RandomElasticTransform
        RandomGaussianBlur RandomHue RandomPerspective RandomPosterization RandomSaturation
        RandomSharpness Solarization
    """,
    "It runs other code, and gets a pass for each draw as Lambda does": """
        FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper
    """,
    "It is only a base class": "Layer Wrapper",
}
