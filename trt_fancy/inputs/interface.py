"""What an ONNX model takes and gives."""

from onnx import ModelProto

from trt_fancy.graph.shapes.inference import infer, info_of, tensor_infos
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.io.interface import Interface
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import TensorInfo


def interface_of(model: ModelProto, profile: Profile) -> Interface:
    least, most = ({name: span[point] for name, span in profile.items()} for point in (0, 2))
    at_min = tensor_infos(infer(model, least))
    at_max = at_min if most == least else tensor_infos(infer(model, most))
    outputs = {}
    for value in model.graph.output:
        declared = info_of(value.type)
        low, high = at_min[value.name], at_max[value.name]
        said = declared.sizes if declared.rank == low.rank else (-1,) * len(low.sizes)
        # Exporters can leave a stale size on an output, so inference has the first word.
        sizes = [
            (a if a >= 0 else stated) if a == b else -1
            for a, b, stated in zip(low.sizes, high.sizes, said, strict=False)
        ]
        shape = None if low.shape is None else tuple(n if n >= 0 else None for n in sizes)
        outputs[value.name] = TensorInfo(declared.dtype or low.dtype, shape)
    dtypes = {name: info.dtype for name, info in model_inputs(model).items()}
    return Interface.within(profile, dtypes, outputs)
