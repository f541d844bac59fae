"""What an ONNX model takes and gives."""

from onnx import ModelProto

from trt_fancy.graph.shapes.inference import infer, info_of, tensor_infos
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.io.interface import Interface
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import TensorInfo


def interface_of(model: ModelProto, profile: Profile) -> Interface:
    ends = [tensor_infos(infer(model, {n: r[end] for n, r in profile.items()})) for end in (0, 2)]
    outputs = {}
    for value in model.graph.output:
        declared = info_of(value.type)
        low, high = (infos[value.name] for infos in ends)
        said = declared.sizes if declared.rank == low.rank else (-1,) * len(low.sizes)
        # Exporters can leave a stale size on an output, so inference has the first word.
        sizes = [
            (a if a >= 0 else own) if a == b else -1
            for a, b, own in zip(low.sizes, high.sizes, said, strict=False)
        ]
        shape = None if low.shape is None else tuple(n if n >= 0 else None for n in sizes)
        outputs[value.name] = TensorInfo(declared.dtype or low.dtype, shape)
    dtypes = {name: info.dtype for name, info in model_inputs(model).items()}
    return Interface.within(profile, dtypes, outputs)
