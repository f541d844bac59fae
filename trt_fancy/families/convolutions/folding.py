"""Writes a convolution as a Conv between tensors whose positions are folded into their channels.

A tensor x that is folded by f along an axis holds x[c, f * i + p] at [p * C + c, i], where p is
the phase. Each tap of the convolution joins one phase of its input to one phase of its output, at a
fixed distance in i. So the taps can be laid out in a new kernel, with zeros everywhere else.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trt_fancy.families.convolutions import phases
from trt_fancy.families.convolutions.convolution import Axis, Convolution
from trt_fancy.graph.builder import NodeBuilder

_TO_THE_END = 2**31 - 1


class Tap(NamedTuple):
    """Where tap `old` stands in the new kernel, for one phase of the output."""

    old: int
    new: int
    input_phase: int
    output_phase: int


@dataclass(frozen=True)
class FoldedAxis:
    """One axis of the new Conv, which is `window`.

    fold_in, fold_out: how many positions of the input and of the output share a folded one.
    padding: the zeros after the input that fill its last folded position. If `is_ragged`, that
        number varies with the length, and this is the largest.
    surplus, early: the positions at the end of the unfolded result, and at its start, that the
        original does not have.
    """

    window: Axis
    taps: Sequence[Tap]
    fold_in: int
    fold_out: int
    padding: int
    is_ragged: bool
    surplus: int
    early: int = 0


def _links(axis: Axis, fold_in: int, fold_out: int) -> list[Tap]:
    """The taps, with `new` as the distance from the folded output to the folded input."""
    links = []
    for old in range(axis.taps):
        reach = axis.dilation * old - axis.begin
        for phase in range(fold_in if axis.is_transposed else fold_out):
            if axis.is_transposed:
                distance, other = divmod(axis.stride * phase + reach, fold_out)
                links.append(Tap(old, -distance, phase, other))
            else:
                distance, other = divmod(axis.stride * phase + reach, fold_in)
                links.append(Tap(old, distance, other, phase))
    return links


def fold_axis(axis: Axis, fold: int) -> FoldedAxis | None:
    """Folds the shorter side of `axis` by `fold`, and the longer by that times the stride.

    None if no fixed padding and cropping give the original's length for every input.
    """
    folds = fold * axis.stride, fold
    fold_in, fold_out = folds[::-1] if axis.is_transposed else folds
    made = (axis.output_length + fold_out - 1) // fold_out
    surplus = made * fold_out - axis.output_length
    for most in range(fold_in - 1, 2 * fold_in - 1):
        length = (axis.length + most) // fold_in
        if isinstance(lost := length - made, int) and isinstance(surplus, int):
            break
    else:
        return None
    links = _links(axis, fold_in, fold_out)
    distances = {link.new for link in links}
    # A Conv cannot crop, so taps of zero take the place of a negative padding.
    first, last = min(*distances, 0), max(*distances, lost)
    step = math.gcd(*(distance - first for distance in (*distances, last))) or 1
    window = Axis(length, (last - first) // step + 1, 1, step, -first, last - lost)
    taps = [link._replace(new=(link.new - first) // step) for link in links]
    if isinstance(padding := length * fold_in - axis.length, int):
        return FoldedAxis(window, taps, fold_in, fold_out, padding, False, surplus)
    return FoldedAxis(window, taps, fold_in, fold_out, most, True, surplus)


@dataclass(frozen=True)
class Folding:
    """An ungrouped convolution in folded form.

    spare: how many channels of zeros follow those of the input, before it is folded.
    """

    convolution: Convolution
    axes: Sequence[FoldedAxis]
    spare: int = 0

    @property
    def inputs(self) -> int:
        return (self.convolution.inputs + self.spare) * math.prod(a.fold_in for a in self.axes)

    @property
    def outputs(self) -> int:
        return self.convolution.outputs * math.prod(axis.fold_out for axis in self.axes)

    @property
    def pads_or_crops(self) -> bool:
        return any(axis.padding or axis.surplus or axis.early for axis in self.axes)

    def weight(self) -> np.ndarray:
        convolution, axes = self.convolution, self.axes
        old = convolution.weight()
        old = old.swapaxes(0, 1) if convolution.is_transposed else old
        folds_in, folds_out = [a.fold_in for a in axes], [a.fold_out for a in axes]
        kernel = [axis.window.taps for axis in axes]
        channels = convolution.outputs, convolution.inputs + self.spare
        new = np.zeros((*folds_out, channels[0], *folds_in, channels[1], *kernel), old.dtype)
        for taps in itertools.product(*(axis.taps for axis in axes)):
            source, target, phases_in, phases_out = zip(*taps, strict=True)
            new[*phases_out][:, *phases_in, : convolution.inputs, *target] = old[:, :, *source]
        return new.reshape(self.outputs, self.inputs, *kernel)

    def emit(self, out: NodeBuilder) -> list[str]:
        """Adds the nodes, and returns the tensor that equals the convolution's result."""
        convolution, axes = self.convolution, self.axes
        node, windows = convolution.node, [axis.window for axis in axes]
        padding, ragged = [a.padding for a in axes], [a.fold_in if a.is_ragged else 1 for a in axes]
        x = phases.pad(out, node.input(0), [0, self.spare, *padding], [1, 1, *ragged])
        lengths = [window.length for window in windows]
        x = phases.fold(out, x, self.inputs, [axis.fold_in for axis in axes], lengths)
        constants = [self.weight()]
        if (bias := convolution.bias()) is not None:
            constants.append(np.tile(bias, self.outputs // convolution.outputs))
        y = out.emit(
            "Conv",
            x,
            *(out.constant(value, value.dtype) for value in constants),
            name=node.proto.name,
            kernel_shape=[window.taps for window in windows],
            dilations=[window.dilation for window in windows],
            pads=[window.begin for window in windows] + [window.end for window in windows],
        )
        lengths = [window.output_length for window in windows]
        y = phases.unfold(out, y, convolution.outputs, [axis.fold_out for axis in axes], lengths)
        if cropped := {at: axis for at, axis in enumerate(axes, 2) if axis.surplus or axis.early}:
            starts = [axis.early for axis in cropped.values()]
            ends = [-axis.surplus or _TO_THE_END for axis in cropped.values()]
            y = out.emit("Slice", y, starts=starts, ends=ends, axes=list(cropped))
        return [y]


def fold(convolution: Convolution, by: int = 1, spare: int = 0) -> Folding | None:
    """Folds each axis by its stride, and the last one by a further factor `by`.

    No axis keeps a stride: TensorRT-RTX 1.6 miscomputes a 16x1 kernel with a stride of 16x1.
    """
    *others, last = convolution.axes
    axes = [*(fold_axis(axis, 1) for axis in others), fold_axis(last, by)]
    found = [axis for axis in axes if axis]
    if len(found) < len(axes) or convolution.groups != 1:
        return None
    if convolution.scope.opset < phases.RAGGED_FROM_OPSET and any(a.is_ragged for a in found):
        return None
    return Folding(convolution, found, spare)


def fold_and_crop(convolution: Convolution) -> Folding | None:
    """Folds a ConvTranspose as if nothing were cut from the start of its result, and cuts later.

    That costs a copy. But a padding of half the stride would spread two taps over three.
    """
    axes = convolution.axes
    if not (whole := fold(replace(convolution, axes=tuple(replace(a, begin=0) for a in axes)))):
        return None
    pairs = zip(whole.axes, axes, strict=True)
    return Folding(convolution, [replace(folded, early=axis.begin) for folded, axis in pairs])
