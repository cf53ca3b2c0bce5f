"""A SavedModel as a Keras 3 layer that can be fine-tuned, saved and exported again."""

import base64
import contextlib
import io
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kcm._core.keras_internals import enclosing_scope
from keras_kcm._core.types import Config, Specs, Tensors
from keras_kcm.layers._network.saved_function import SavedFunction

_GRAPH = "saved_model.pb"
_REPLICA_STRIDE = 1_000_003
# The layer that last described itself, by its graph. `clone_model` hands over only the config.
_DESCRIBED: weakref.WeakValueDictionary[str, "Reusable"] = weakref.WeakValueDictionary()


@keras.saving.register_keras_serializable(package="keras_kcm")
class Reusable(keras.layers.Layer):
    """Calls a SavedModel, and makes its variables the weights of this layer.

    This is what `hub.KerasLayer` is to Keras 2. A Reusable SavedModel, such as `export_reusable`
    writes, trains as it did at home: with fresh noise, Dropout, BatchNormalization updates and its
    regularisers. A plain serving export works too, but has only its inference mode.

    A `.keras` file holds the graph and the weights, so it does not need the folder. The graph is
    code: as with `keras.layers.TFSMLayer`, loading such a file needs `safe_mode=False`.

    Args:
        path: The folder of a SavedModel that you trust, or what `tf.saved_model.load` returned.
        trainable: Whether to fine-tune. If not, the layer always runs in inference mode.

    Shapes: those of the export. Inputs are cast to its dtypes, whatever the dtype policy.
    """

    def __init__(self, path: Any, trainable: bool = True, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        # Not `self.path`, which Keras keeps for a layer's place in its model.
        self._folder: str | None = None
        self._graph: str | None = None
        if hasattr(path, "signatures"):
            self._loaded = path
        else:
            self._folder = os.fspath(path)
            self._loaded = _load(self._folder)
            self._graph = _pack(self._folder)
        self._function = SavedFunction(self._loaded)
        self._saved_weights = _wrap_variables(self._loaded, self._function)
        self._lacks_weights = False
        self.trainable = trainable
        # Keras compiles with XLA on a GPU unless told not to, and only our exports say if they can.
        with tf.init_scope():
            self.supports_jit = bool(getattr(self._loaded, "supports_jit", bool)())
        self.built = True

    def call(self, inputs: Tensors, training: bool | None = False) -> Tensors:
        """Runs the saved function, and adds its regularisation losses."""
        for loss in self.regularization_losses:
            self.add_loss(loss())
        training, stateless = bool(training) and self.trainable, enclosing_scope() is not None
        if not stateless:
            self._require_weights()
        with contextlib.ExitStack() as stack:
            if self._function.moves_state(training):
                if stateless:
                    stack.enter_context(self._state_in_scope())
                stack.enter_context(self._seeds_of_replica())
            return self._function(inputs, training)

    def _require_weights(self) -> None:
        with tf.init_scope():
            if self._lacks_weights and any(np.isnan(w).any() for w in self.get_weights()):
                raise ValueError(
                    f"'{self.name}' was rebuilt from a config, which holds no weights, and its "
                    f"folder '{self._folder}' is gone or has changed. Call `load_weights` or "
                    "`set_weights` first."
                )
        self._lacks_weights = False

    def _state(self) -> list[tuple[keras.Variable, tf.Variable]]:
        pairs = zip(self._saved_weights, _variables(self._loaded, self._function), strict=True)
        return [(weight, variable) for weight, variable in pairs if variable.dtype.is_numeric]

    @contextlib.contextmanager
    def _state_in_scope(self) -> Iterator[None]:
        """The saved graph writes to its variables itself, so hand those updates to Keras."""
        state = [(w, v, tf.identity(v)) for w, v in self._state() if not w.trainable]
        for weight, variable, _ in state:
            variable.assign(weight.value)
        yield
        for weight, variable, before in state:
            weight.assign(tf.identity(variable))
            variable.assign(before)

    @contextlib.contextmanager
    def _seeds_of_replica(self) -> Iterator[None]:
        """The saved graph does not know its replica, so each shifts its copy of the seeds."""
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            yield
            return
        seeds = [v for _, v in self._state() if v.dtype.is_integer and v.shape == (2,)]
        shift = tf.stack([_REPLICA_STRIDE * context.replica_id_in_sync_group, 0])
        for seed in seeds:
            seed.assign_add(tf.cast(shift, seed.dtype))
        yield
        for seed in seeds:
            seed.assign_sub(tf.cast(shift, seed.dtype))

    @property
    def regularization_losses(self) -> list[Any]:
        """The SavedModel's penalties, as functions without arguments; none while frozen."""
        return list(getattr(self._loaded, "regularization_losses", ())) if self.trainable else []

    @property
    def input_signature(self) -> Specs:
        """The `tf.TensorSpec` of the saved function's inputs, nested like them."""
        return self._function.input_specs

    def get_config(self) -> Config:
        """Holds the compressed graph and its assets, but not the weights."""
        if self._graph is None:
            with tempfile.TemporaryDirectory() as folder:
                tf.saved_model.save(self._loaded, folder, signatures=self._loaded.signatures)
                self._graph = _pack(folder)
        _DESCRIBED[self._graph] = self
        return {**super().get_config(), "path": self._folder, "graph": self._graph}

    @classmethod
    def from_config(cls, config: Config, safe_mode: bool | None = None) -> "Reusable":
        """Rebuilds the layer, if Keras's safe mode allows it.

        The weights come from the original folder if it still holds the same graph, or else from the
        layer that is being cloned. Otherwise the layer refuses to run until they are loaded, which
        `keras.saving.load_model` does next.
        """
        try:
            _SafeModeGate.from_config({}, safe_mode=safe_mode)
        except ValueError:
            raise ValueError(
                "This model contains a `Reusable` layer, whose SavedModel is code and can run "
                "anything when loaded. If you trust the file, pass `safe_mode=False` to the "
                "loading function, or call `keras.config.enable_unsafe_deserialization()`."
            ) from None
        config = dict(config)
        folder, graph = config.pop("path"), config.pop("graph")
        if folder and _holds_graph(folder, graph):
            return cls(folder, **config)
        layer = cls(_load_without_weights(graph), **config)
        layer._folder, layer._graph = folder, graph
        layer._lacks_weights = True
        if (source := _DESCRIBED.get(graph)) is not None:
            layer.set_weights(source.get_weights())
        return layer


def as_layer(value: Any) -> Any:
    """A loaded SavedModel as a `Reusable`; anything else as it is."""
    return Reusable(value) if hasattr(value, "signatures") else value


class _SafeModeGate(keras.layers.TFSMLayer):
    """Keras keeps its safe-mode flag private, but this class's `from_config` raises by it."""

    def __init__(self) -> None:
        pass


def _load(folder: str) -> Any:
    if not tf.io.gfile.exists(folder):
        raise FileNotFoundError(
            f"There is no SavedModel at '{folder}'. Pass the folder that `export_reusable` wrote."
        )
    if not tf.io.gfile.isdir(folder) or not tf.io.gfile.exists(os.path.join(folder, _GRAPH)):
        raise ValueError(
            f"'{folder}' is not a SavedModel: expected a folder with {_GRAPH} in it. For a "
            "`.keras` file, use `keras.saving.load_model`."
        )
    try:
        return tf.saved_model.load(folder)
    except Exception as error:  # A cut file surfaces as any of several unrelated types.
        raise ValueError(
            f"The SavedModel at '{folder}' cannot be read; it may be truncated, or need an "
            f"operation that is not installed. Copy or export it again. Cause: {error}"
        ) from error


def _variables(loaded: Any, function: SavedFunction) -> list[tf.Variable]:
    """Every variable, in an order that depends on the graph alone."""
    used = (variable for trace in function.traces for variable in trace.variables)
    found = (*getattr(loaded, "variables", ()), *used)
    return list({id(variable): variable for variable in found}.values())


def _wrap_variables(loaded: Any, function: SavedFunction) -> list[keras.Variable]:
    variables = _variables(loaded, function)
    declared = getattr(loaded, "trainable_variables", [v for v in variables if v.trainable])
    trainable = {id(variable) for variable in declared}
    # Given a `tf.Variable`, Keras shares it rather than copies it.
    return [
        keras.Variable(
            variable,
            dtype=variable.dtype.name,
            trainable=id(variable) in trainable,
            autocast=False,
            name=variable.name.split(":")[0].replace("/", "_"),
        )
        for variable in variables
    ]


def _pack(folder: str) -> str:
    """The graph and the assets of a SavedModel as one ASCII string."""
    assets = tf.io.gfile.join(folder, "assets")
    names = sorted(tf.io.gfile.listdir(assets)) if tf.io.gfile.isdir(assets) else []
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in (_GRAPH, *(f"assets/{name}" for name in names)):
            with tf.io.gfile.GFile(tf.io.gfile.join(folder, name), "rb") as file:
                archive.writestr(zipfile.ZipInfo(name), file.read(), zipfile.ZIP_DEFLATED)
    return base64.b64encode(buffer.getvalue()).decode("ascii")


def _holds_graph(folder: str, graph: str) -> bool:
    complete = all(Path(folder, name).exists() for name in (_GRAPH, "variables/variables.index"))
    return complete and _pack(folder) == graph


def _load_without_weights(graph: str) -> Any:
    folder = tempfile.mkdtemp(prefix="keras_kcm_")
    try:
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(graph))) as archive:
            archive.extractall(folder)
        options = tf.saved_model.LoadOptions(experimental_skip_checkpoint=True)
        loaded = tf.saved_model.load(folder, options=options)
    except Exception as error:
        shutil.rmtree(folder)
        raise ValueError(
            f"The graph stored for a `Reusable` layer is damaged. Save it again. Cause: {error}"
        ) from error
    # Asset files are read again when the model is exported.
    weakref.finalize(loaded, shutil.rmtree, folder, ignore_errors=True)
    for variable in _variables(loaded, SavedFunction(loaded)):
        blank = np.nan if variable.dtype.is_floating else 0
        variable.assign(np.full(variable.shape, blank, variable.dtype.as_numpy_dtype))
    return loaded
