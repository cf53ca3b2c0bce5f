"""Which axes of an example are an image's height and width."""

from collections.abc import Sequence

import keras

from keras_kcm._core import arguments

_MAX_COLOURS = 4


class ImageFormat:
    """A `data_format` argument. None stands for Keras's default, unless the shape belies that."""

    def __init__(self, data_format: str | None) -> None:
        self._is_stated = data_format is not None
        self.name = arguments.choice(
            "data_format",
            data_format or keras.config.image_data_format(),
            ("channels_last", "channels_first"),
        )

    def height_axis(self, example_shape: Sequence[int | None], user: str) -> int:
        """Within one example; the width is the next axis. Raises unless it is an image."""
        shape = tuple(example_shape)
        if len(shape) not in (2, 3):
            raise ValueError(
                f"{user} needs images, with a height, a width and perhaps channels, but an example "
                f"has shape {shape}. Reshape it, or use additive noise or Mixup."
            )
        is_first = len(shape) == 3 and self.name == "channels_first"
        channels, other = (shape[0], shape[-1]) if is_first else (shape[-1], shape[0])
        is_belied = other is not None and other <= _MAX_COLOURS < (channels or _MAX_COLOURS + 1)
        if len(shape) == 3 and is_belied and not self._is_stated:
            raise ValueError(
                f"An example of shape {shape} may have its channels first or last. Give {user} "
                '`data_format="channels_first"` or `data_format="channels_last"`.'
            )
        return int(is_first)


def has_spatial_axes(batch_shape: Sequence[int | None]) -> bool:
    """Whether an example is more than a number or a vector."""
    return any(size != 1 for size in batch_shape[1:-1])
