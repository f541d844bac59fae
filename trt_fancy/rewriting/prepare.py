"""TEMPORARY"""

from onnx import ModelProto

from trt_fancy.rewriting.rewrite import decomposed


def prepare(model: ModelProto) -> None:
    model.CopyFrom(decomposed(model).model)
