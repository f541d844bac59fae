"""Triton's config.pbtxt."""

from collections.abc import Sequence

from google.protobuf.text_encoding import CEscape

from trt_fancy.serving.settings import Settings
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Interface

DATA_TYPES = {
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind.upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "bool": "BOOL",
}


def max_batch_size(interface: Interface) -> int:
    """Returns 0 unless every input and output shares one dynamic first dimension."""
    varies = all(info.shape and info.shape[0] is None for info in interface.outputs.values())
    return interface.profile.batch_limit if varies else 0


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'


def _data_type(name: str, dtype: str) -> str:
    if dtype not in DATA_TYPES:
        raise FancyError(
            f"{name!r} is {dtype or 'not a tensor'}, which cannot be served. "
            "Give it a float or integer type."
        )
    return f"data_type: TYPE_{DATA_TYPES[dtype]}"


def _tensor(kind: str, name: str, dtype: str, sizes: Sequence[int], settings: Settings) -> str:
    """Declares one input or output. Triton has no scalars, so those get a length of 1."""
    if not sizes and settings.backend == "tensorrt":
        raise FancyError(
            f"{name!r} is a scalar, which Triton's TensorRT backend cannot serve. "
            "Give it a dimension, or leave out --backend tensorrt."
        )
    dims = f"dims: {_dims(sizes, settings) or [1]}"
    if settings.max_batch_size and len(sizes) == 1:
        dims += " reshape { shape: [] }"
    if settings.backend == "tensorrt" and name in settings.interface.profile.contents:
        dims += " is_shape_tensor: true"
    return f"{kind} {{ name: {_quoted(name)} {_data_type(name, dtype)} {dims} }}"


def _dims(sizes: Sequence[int], settings: Settings) -> list[int]:
    return list(sizes[1:] if settings.max_batch_size else sizes)


def contract(settings: Settings) -> list[str]:
    """Returns the config's lines that clients depend on. A later version may only widen them."""
    lines = [f"max_batch_size: {settings.max_batch_size}"]
    for name, spec in settings.interface.inputs.items():
        sizes = [a if a == b else -1 for a, b in zip(spec.shapes.min, spec.shapes.max, strict=True)]
        lines.append(_tensor("input", name, spec.dtype, sizes, settings))
    for name, info in settings.interface.outputs.items():
        if info.shape is None:
            raise FancyError(
                f"The rank of output {name!r} is not known. Declare its shape in the model."
            )
        lines.append(_tensor("output", name, info.dtype, info.sizes, settings))
    return lines


def _warm_up(settings: Settings) -> list[str]:
    """Returns the warm-up section. Triton sends zeros, and crashes on an empty output."""
    fixed = all(info.count for info in settings.interface.outputs.values())
    if not (fixed or settings.stacks) or settings.interface.profile.contents:
        return []
    lines = ["model_warmup {", '  name: "zeros"', "  batch_size: 1"]
    for key, spec in settings.interface.inputs.items():
        dims = _dims(spec.shapes.opt, settings) or [1]
        value = f"{_data_type(key, spec.dtype)} dims: {dims} zero_data: true"
        lines.append(f"  inputs {{ key: {_quoted(key)} value {{ {value} }} }}")
    return [*lines, "}"]


def render_config(name: str, settings: Settings, instances: int, queue_delay_us: int) -> str:
    lines = [f"name: {_quoted(name)}", f'backend: "{settings.backend}"', *contract(settings)]
    if settings.backend == "tensorrt":
        lines.insert(2, 'platform: "tensorrt_plan"')
    group = f"count: {instances} kind: KIND_{settings.device.upper()}"
    if settings.backend == "tensorrt":  # it uses only the first profile, unless told
        group += "".join(f' profile: "{n}"' for n in range(len(settings.interface.profiles)))
    lines.append(f"instance_group {{ {group} }}")
    if settings.max_batch_size:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {queue_delay_us} }}")
    return "\n".join([*lines, *_warm_up(settings), ""])
