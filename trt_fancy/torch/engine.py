"""From a module to ONNX, and on to a module that runs the engine."""

import inspect
import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_fancy.conversion.convert import convert
from trt_fancy.execution.gpu import GpuRunner
from trt_fancy.execution.load import load
from trt_fancy.graph.inference import TensorInfo
from trt_fancy.inputs.shapes import checked_range, spell
from trt_fancy.options import Options
from trt_fancy_plugins import FancyError
from trt_fancy_plugins.gpu import driver

OPSET = 18


class EngineModule(nn.Module):
    """Runs a loaded model on GPU tensors, on the current stream. It has no gradient.

    Args:
        runner: What `trt_fancy.load` returns. `close` closes it.
        structure: An example of what to return: any nesting of tuples, lists and dicts, with a leaf
            for each output. By default, the only output, or a tuple of them all.
    """

    def __init__(self, runner: GpuRunner, structure: Any = None) -> None:
        super().__init__()
        self.runner = runner
        names = tuple(runner.interface.outputs)
        if structure is None:
            structure = names[0] if len(names) == 1 else names
        leaves, self._nesting = pytree.tree_flatten(structure)
        self._present = [leaf is not None for leaf in leaves]
        if sum(self._present) != len(names):
            raise FancyError(f"structure needs a leaf for each of {', '.join(names)}.")
        self._resources = ExitStack()
        self._resources.callback(runner.close)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *tensors: Tensor, **named: Tensor) -> Any:
        """Starts the run, and returns without waiting for it.

        Args:
            *tensors: The inputs, in the model's order.
            **named: The rest, by name.
        """
        names = list(self.runner.interface.inputs)
        if len(tensors) > len(names) or named.keys() & names[: len(tensors)]:
            raise FancyError(f"The inputs are {', '.join(names)}. Give each once.")
        feeds = dict(zip(names, tensors, strict=False)) | named
        if not any(isinstance(value, Tensor) and value.is_cuda for value in feeds.values()):
            raise FancyError("The engine runs on the GPU. Move the inputs there with .cuda().")
        results = iter(self.runner.infer(feeds).values())
        leaves = [next(results) if present else None for present in self._present]
        return pytree.tree_unflatten(leaves, self._nesting)

    def close(self) -> None:
        """Frees the engine's memory."""
        self._resources.close()

    def extra_repr(self) -> str:
        inputs = self.runner.interface.inputs.items()
        return ", ".join([self.runner.path, *(f"{n}: {i.dtype} {i.shapes}" for n, i in inputs)])


def _input_names(module: nn.Module, examples: Sequence[Any]) -> list[str]:
    """Those of `forward`'s arguments, with *args as args_0, args_1 and so on."""
    if not examples or not all(isinstance(example, Tensor) for example in examples):
        raise FancyError(
            "The examples must be tensors, one for each argument of forward. "
            "Wrap the module in one that fixes its other arguments."
        )
    try:
        given = inspect.signature(module.forward).bind(*examples).arguments
    except TypeError as error:
        raise FancyError(f"The examples do not fit the module's forward: {error}.") from error
    names = []
    for name, value in given.items():
        names += [f"{name}_{i}" for i in range(len(value))] if isinstance(value, tuple) else [name]
    return names


def _varying_axes(
    names: Sequence[str], examples: Sequence[Tensor], options: Options
) -> dict[str, list[int]]:
    """Those on which an input's shapes in `options` differ from its example's."""
    choices = [options.shapes, *options.profiles]
    if unknown := {name for own in (*choices, options.dims) for name in own} - set(names):
        raise FancyError(
            f"forward has no input {min(unknown)!r}. It has {', '.join(names)}. "
            "Give their sizes in `shapes` or `profiles`."
        )
    varying = {}
    for name, example in zip(names, examples, strict=True):
        info = TensorInfo("", (None,) * example.ndim)
        ranges = [checked_range(name, own[name], info) for own in choices if name in own]
        shapes = [shape for own in ranges for shape in own]
        sizes = zip(example.shape, *shapes, strict=True)
        varying[name] = [axis for axis, own in enumerate(sizes) if len(set(own)) > 1]
    return varying


class _Flat(nn.Module):
    """Both exporters get a module that takes tensors and returns a tuple of them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(t for t in pytree.tree_leaves(self.module(*tensors)) if t is not None)


def export(
    module: nn.Module,
    examples: Tensor | Sequence[Tensor],
    path: str | os.PathLike[str],
    options: Options | None = None,
    dynamo: bool = True,
) -> Any:
    """Writes the module, in evaluation mode, as ONNX. Returns its result for the examples.

    Args:
        module: Its inputs take the names of `forward`'s arguments.
        examples: A tensor for each of them.
        path: The .onnx file. Large weights go in files beside it.
        options: An axis is dynamic where `shapes` or `profiles` give it several sizes.
        dynamo: Whether to use the exporter that is built on torch.export, or the TorchScript one.
    """
    examples = (examples,) if isinstance(examples, Tensor) else tuple(examples)
    names = _input_names(module, examples)
    varying = _varying_axes(names, examples, options or Options())
    if dynamo:
        shapes = tuple(dict.fromkeys(varying[name], torch.export.Dim.DYNAMIC) for name in names)
        choices: dict[str, Any] = {"dynamic_shapes": (shapes,), "verbose": False}
    else:
        axes = {name: {axis: f"{name}_{axis}" for axis in varying[name]} for name in names}
        choices = {"dynamic_axes": axes}
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        flat = _Flat(module).eval()
        with torch.no_grad(), warnings.catch_warnings():
            for kind in (DeprecationWarning, FutureWarning):  # the caller cannot act on them
                warnings.simplefilter("ignore", kind)
            result = module(*examples)
            leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
            if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
                raise FancyError("forward must return tensors, alone or in tuples, lists or dicts.")
            outputs = [f"output_{index}" for index in range(len(leaves))]
            choices |= {"input_names": names, "output_names": outputs, "opset_version": OPSET}
            torch.onnx.export(flat, examples, os.fspath(path), dynamo=dynamo, **choices)
    except torch.onnx.OnnxExporterError as error:
        if isinstance(error.__cause__, FancyError):
            raise error.__cause__ from None
        reason = str(error.__cause__ or error).strip().split("\n")[0].rstrip(".")
        sizes = ", ".join(spell(example.shape) for example in examples)
        raise FancyError(
            f"torch could not export the module for inputs of {sizes}: {reason}. "
            f"Try the other exporter, with dynamo={not dynamo}."
        ) from error
    finally:
        for layer, training in modes:
            layer.training = training
    return result


def to_engine(
    module: nn.Module,
    examples: Tensor | Sequence[Tensor],
    options: Options | None = None,
    *,
    save: str | os.PathLike[str] | None = None,
    dynamo: bool = True,
) -> EngineModule:
    """Exports, rewrites and builds the module, with its weights as they are now.

    Args:
        module: On the CPU or a GPU. It is not changed.
        examples: A tensor for each argument of `forward`. The engine runs on their GPU, if any.
        options: As for `convert`. Dynamic sizes go in `shapes`, under the arguments' names.
        save: Where to keep the engine, as `convert` writes it.
        dynamo: Whether to use the exporter that is built on torch.export, or the TorchScript one.
    """
    driver.api()  # a machine without a GPU says so before the export
    device = next((t.get_device() for t in pytree.tree_leaves(examples) if _is_cuda(t)), None)
    with ExitStack() as unless_loaded:
        # The staged path reads the weights again for each new shape.
        folder = unless_loaded.enter_context(tempfile.TemporaryDirectory(prefix="trt-fancy-"))
        path = Path(folder, "model.onnx")
        result = export(module, examples, path, options, dynamo)
        if save:
            convert(path, save, options)
        runner = load(save, device=device) if save else load(path, options, device=device)
        engine = EngineModule(runner, result)
        engine._resources.enter_context(unless_loaded.pop_all())
    return engine


def _is_cuda(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda
