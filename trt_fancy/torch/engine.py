"""From a module to ONNX, and on to a module that runs the engine."""

import inspect
import os
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_fancy.conversion.convert import convert
from trt_fancy.conversion.load import load
from trt_fancy.inputs.shapes import checked_range
from trt_fancy.options import Options
from trt_fancy.torch.assumptions import shapes_to_try, traced_program
from trt_fancy.torch.checking import check_sizes, left_unchanged
from trt_fancy_plugins import FancyError, MachineError, files
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.interface import Feeds, Interface
from trt_fancy_plugins.io.profiles import ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo, shape_text
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.runner import Runner

OPSET = 18


class EngineModule(nn.Module):
    """Runs a loaded model on GPU tensors, on the current stream. It has no gradient.

    Args:
        runner: What `trt_fancy.load` returns. `close` closes it.
        structure: What to return: outputs' names, or None, in any nesting of tuples, lists and
            dicts. By default, the only output, or a tuple of them all.
        arguments: The names of its arguments, in order. Those that the model lacks are ignored.
            By default, the model's inputs.
    """

    def __init__(
        self, runner: Runner, structure: Any = None, arguments: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.runner = runner
        self._arguments = list(arguments or runner.interface.inputs)
        self._unused = set(arguments) - runner.interface.inputs.keys()
        names = tuple(runner.interface.outputs)
        if structure is None:
            structure = names[0] if len(names) == 1 else names
        self._leaves, self._nesting = pytree.tree_flatten(structure)
        if not all(leaf is None or (type(leaf) is str and leaf in names) for leaf in self._leaves):
            raise FancyError(f"structure may hold only these names: {', '.join(names)}.")
        self._resources = ExitStack()
        self._resources.callback(runner.close)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *tensors: Tensor, **named: Tensor) -> Any:
        """Starts the run, and returns without waiting for it.

        Args:
            *tensors: The inputs, in the order of `arguments`.
            **named: The rest, by name.
        """
        names = self._arguments
        if len(tensors) > len(names) or named.keys() & names[: len(tensors)]:
            raise FancyError(f"The inputs are {', '.join(names)}. Give each once.")
        given = dict(zip(names, tensors, strict=False)) | named
        feeds = {name: tensor for name, tensor in given.items() if name not in self._unused}
        if isinstance(self.runner, GpuRunner) and not any(map(_is_cuda, feeds.values())):
            raise FancyError("The engine runs on the GPU. Move the inputs there with .cuda().")
        results = self.runner.infer(feeds)
        return pytree.tree_unflatten(map(results.get, self._leaves), self._nesting)

    def close(self) -> None:
        """Frees the engine's memory."""
        self._resources.close()

    def extra_repr(self) -> str:
        inputs = self.runner.interface.inputs.items()
        return ", ".join([self.runner.path, *(f"{n}: {i.dtype} {i.shapes}" for n, i in inputs)])


def _listed(examples: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (examples,) if isinstance(examples, Tensor) else tuple(examples)


def _copies(examples: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Clones the examples: a module may change them, and tracers merge identical tensors."""
    return tuple(example.detach().clone() for example in examples)


def _input_names(module: nn.Module, examples: Sequence[Any]) -> list[str]:
    """Returns the names of `forward`'s arguments, with *args as args_0, args_1 and so on."""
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


def _profiles(
    names: Sequence[str], examples: Sequence[Tensor], options: Options
) -> list[dict[str, ShapeRange]]:
    """Returns, for each profile, the shape ranges of the inputs that `options` names."""
    choices = [options.shapes, *options.profiles]
    if unknown := {name for given in (*choices, options.dims) for name in given} - set(names):
        raise FancyError(
            f"forward has no input {min(unknown)!r}. It has {', '.join(names)}. "
            "Give their sizes in `shapes` or `profiles`."
        )
    infos = {n: TensorInfo("", (None,) * t.ndim) for n, t in zip(names, examples, strict=True)}
    merged = ({**options.shapes, **part} for part in options.profiles or [{}])
    return [{n: checked_range(n, sizes, infos[n]) for n, sizes in part.items()} for part in merged]


def _varying_axes(
    names: Sequence[str], examples: Sequence[Tensor], profiles: Sequence[dict[str, ShapeRange]]
) -> dict[str, list[int]]:
    """Finds the axes on which each input's shapes in the profiles differ from its example's."""
    varying = {}
    for name, example in zip(names, examples, strict=True):
        shapes = [shape for part in profiles for shape in part.get(name, ())]
        sizes = zip(example.shape, *shapes, strict=True)
        varying[name] = [axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1]
    return varying


class _Flat(nn.Module):
    """Wraps a module so that both exporters see tensors in, and a tuple of tensors out."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(t for t in pytree.tree_leaves(self.module(*tensors)) if t is not None)


def _write(
    flat: _Flat,
    examples: Sequence[Tensor],
    path: Path,
    varying: Mapping[str, Sequence[int]],
    dynamo: bool,
) -> tuple[Any, Any]:
    """Exports. Returns the result's structure, and torch.export's program if there is one."""
    axes = {name: {axis: f"{name}_{axis}" for axis in varying[name]} for name in varying}
    if dynamo:
        choices: dict[str, Any] = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
    else:
        choices = {"dynamic_axes": axes}
    try:
        with torch.no_grad(), warnings.catch_warnings():
            for kind in (DeprecationWarning, FutureWarning):  # the caller cannot act on them
                warnings.simplefilter("ignore", kind)
            warnings.filterwarnings("ignore", "# The axis name: .* will not be used")
            result = flat.module(*_copies(examples))
            leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
            if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
                raise FancyError("forward must return tensors, alone or in tuples, lists or dicts.")
            outputs = [f"output_{index}" for index in range(len(leaves))]
            choices |= {"input_names": list(axes), "output_names": outputs, "opset_version": OPSET}
            done = torch.onnx.export(
                flat, _copies(examples), os.fspath(path), dynamo=dynamo, **choices
            )
            program = done.exported_program if done else None
            if not done and any(varying.values()):
                program = traced_program(flat, _copies(examples), list(varying.values()))
    except torch.onnx.OnnxExporterError as error:
        if isinstance(error.__cause__, FancyError):
            raise error.__cause__ from None
        reason = str(error.__cause__ or error).strip().split("\n")[0].rstrip(".")
        sizes = ", ".join(shape_text(example.shape) for example in examples)
        raise FancyError(
            f"torch could not export the module for inputs of {sizes}: {reason}. "
            f"Try the other exporter, with dynamo={not dynamo}."
        ) from error
    in_turn = iter(outputs)
    return pytree.tree_map_only(Tensor, lambda _: next(in_turn), result), program


def export(
    module: nn.Module,
    examples: Tensor | Sequence[Tensor],
    path: str | os.PathLike[str],
    options: Options | None = None,
    dynamo: bool = True,
) -> Any:
    """Writes the module, in evaluation mode, as ONNX. Returns its result's structure.

    That is the result with the outputs' names, output_0 and so on, in place of the tensors.
    Dynamic axes are named after the input and the axis, as in x_0. Those that torch.export finds
    equal share the name of the first. A module is refused if, at some size in the ranges, it
    takes another branch than the file.

    Args:
        module: Its inputs take the names of `forward`'s arguments.
        examples: A tensor for each of them.
        path: The .onnx file. Large weights go in files beside it.
        options: An axis is dynamic where `shapes` or `profiles` give it several sizes.
        dynamo: Whether to use the exporter that is built on torch.export, or the TorchScript one.
    """
    examples = _listed(examples)
    names = _input_names(module, examples)
    profiles = _profiles(names, examples, options or Options())
    varying = _varying_axes(names, examples, profiles)
    path, flat = Path(path), _Flat(module)
    # The file gets its name only after the check, so a refusal leaves an earlier one as it was.
    with (
        tempfile.TemporaryDirectory(prefix=".trt-fancy-", dir=path.parent) as folder,
        left_unchanged(module),
    ):
        draft = Path(folder, path.name)
        structure, program = _write(flat.eval(), examples, draft, varying, dynamo)
        if any(varying.values()):
            given = dict(zip(names, examples, strict=True))
            shapes = {name: tuple(example.shape) for name, example in given.items()}
            if warning := check_sizes(flat, given, draft, shapes_to_try(program, shapes, profiles)):
                warnings.warn(warning, stacklevel=2)
        for file in sorted(Path(folder).iterdir(), key=draft.__eq__):
            target = path.with_name(file.name)
            files.give_access_of(target if target.exists() else path, file)
            file.replace(target)
    return structure


def _for_inputs_of(model: onnx.ModelProto, options: Options) -> Options:
    """Drops the shapes of unused arguments, which the TorchScript exporter leaves out."""
    kept = {value.name for value in model.graph.input}
    shapes, *profiles = (
        {name: sizes for name, sizes in part.items() if name in kept}
        for part in (options.shapes, *options.profiles)
    )
    return replace(options, shapes=shapes, profiles=profiles)


def _as_inputs(
    model: onnx.ModelProto, options: Options, names: Sequence[str], examples: Sequence[Tensor]
) -> list[Feeds]:
    """Returns the examples as a batch, unless they are constant or outside the ranges."""
    profile, batch = options.profile(model), {}
    for name, example in zip(names, examples, strict=True):
        if name in profile:
            tensor = example.float() if example.dtype == torch.bfloat16 else example
            batch[name] = tensor.numpy(force=True)
    floats = [array for array in batch.values() if array.dtype.kind == "f" and array.size > 1]
    if not all(np.isfinite(array).all() for array in floats):  # as torch.empty may give
        return []
    if not any(array.min() < array.max() for array in floats or batch.values() if array.size):
        return []
    fits = (
        all(part[n].contains(array.shape) for n, array in batch.items()) for part in profile.each
    )
    return [batch] if any(fits) else []


class _NotLoaded(Runner):
    """An engine that was saved on a machine with no GPU."""

    path = "saved, and not loaded"

    def __init__(self, interface: Interface, reason: str) -> None:
        super().__init__()
        self.interface, self._reason = interface, reason

    def infer(self, feeds: Mapping[str, Any]) -> Feeds:
        return self._infer({})

    def _infer(self, feeds: Feeds) -> Feeds:
        raise MachineError(self._reason)


def to_engine(
    module: nn.Module,
    examples: Tensor | Sequence[Tensor],
    options: Options | None = None,
    *,
    save: str | os.PathLike[str] | None = None,
    dynamo: bool = True,
    check: bool = True,
) -> EngineModule:
    """Exports, rewrites and builds the module, with its weights as they are now.

    The engine's memory is freed with the result, or by its `close`.

    Args:
        module: On the CPU or a GPU. It is not changed.
        examples: A tensor for each argument of `forward`. The engine runs on their GPU, if any.
        options: As for `convert`. Dynamic sizes go in `shapes`, under the arguments' names.
        save: Where to keep the engine, as `convert` writes it. This works with no GPU on
            TensorRT-RTX, and the result then cannot be called.
        dynamo: Whether to use the exporter that is built on torch.export, or the TorchScript one.
        check: Check the engine against the exported model on the examples, and repair it, as
            `convert` does.
    """
    device = next((t.get_device() for t in pytree.tree_leaves(examples) if _is_cuda(t)), None)
    no_gpu = driver.why_no_gpu()
    if no_gpu and not save:
        raise MachineError(f"{no_gpu} To build here and run elsewhere, give save=.")
    with tempfile.TemporaryDirectory(prefix="trt-fancy-") as folder, ExitStack() as stack:
        path = Path(folder, "model.onnx")
        structure = export(module, examples, path, options, dynamo)
        examples = _listed(examples)
        names = _input_names(module, examples)
        model = onnx.load(path, load_external_data=False)
        options = _for_inputs_of(model, options or Options())
        inputs = _as_inputs(model, options, names, examples)
        del model  # it may hold the weights, and the build loads its own
        if device is not None:
            stack.enter_context(driver.on_device(device))
        runner: Runner
        if not save:
            runner = load(path, options, inputs=inputs, check=check)
        else:
            done = convert(path, save, options, inputs=inputs, check=check)
            for doubt in done.check.doubts if done.check else ():
                warnings.warn(doubt, stacklevel=2)
            if no_gpu:
                runner = _NotLoaded(done.manifest.interface, f"{no_gpu} Load {save} there.")
            else:
                runner = load(save)
    engine = EngineModule(runner, structure, names)
    weakref.finalize(engine, engine._resources.close).atexit = False
    return engine


def _is_cuda(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda
