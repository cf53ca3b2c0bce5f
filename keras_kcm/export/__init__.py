"""Exports for serving (SavedModel, LiteRT, ONNX) and for reuse in other projects."""

from keras_kcm.export.reusable import export_reusable
from keras_kcm.export.serving import FORMATS, export_model

__all__ = ["FORMATS", "export_model", "export_reusable"]
