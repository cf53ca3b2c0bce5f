"""Names for the nested values that Keras passes around, which no static type can describe."""

from typing import Any, TypeAlias

# A tensor, or a dict, list or tuple of them to any depth. An optional input is None.
Tensors: TypeAlias = Any
# The same nesting, of `keras.KerasTensor`s or `tf.TensorSpec`s.
Specs: TypeAlias = Any
# The same nesting, of shape tuples.
Shapes: TypeAlias = Any
# What `get_config` returns: JSON values by name.
Config: TypeAlias = dict[str, Any]
