"""BatchNormalization in training mode."""

from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, known_shape
from trt_fancy.rewriting.lowering.terms import Term, TermBuilder, is_read


def _running(out: TermBuilder, name: str, current: Term) -> Term:
    momentum = out.node.attributes.get("momentum", 0.9)
    updated = out.typed(name, out.real) * momentum + out.reshape(current, -1) * (1.0 - momentum)
    dtype = out.scope.dtype(name)
    return updated if dtype == out.real else updated.cast(dtype)


def as_moments(node: Node, scope: Scope) -> bool:
    """A batch norm in training mode takes its mean and variance from the batch."""
    if not batchnorm.is_training(node):
        return False
    x, gamma, beta, *stored = node.proto.input
    needed = [is_read(name, scope) for name in node.proto.output[1:]]
    if any(needed[2:]):
        raise Declined("its saved mean or variance is read, and runtimes disagree on those")
    if not node.attributes.get("spatial", 1):
        raise Declined("it has statistics for each pixel")
    rank, out, epsilon = (
        len(known_shape(x, scope)),
        TermBuilder(node, scope),
        batchnorm.epsilon(node),
    )
    if 3 <= rank <= 5 and (scope.shape(x) or ())[0] == 1 and not any(needed):
        scale, bias = (out.typed(name, out.dtype) for name in (gamma, beta))
        return out.finish(out.op("InstanceNormalization", x, scale, bias, epsilon=epsilon))
    axes, wide = [0, *range(2, rank)], out.typed(x, out.real)
    mean = out.op("ReduceMean", wide, axes=axes)
    centred = wide - mean
    variance = out.op("ReduceMean", centred * centred, axes=axes)
    scale, bias = (out.typed(n, out.real).followed_by(max(rank - 2, 0)) for n in (gamma, beta))
    y = out.narrowed(centred / out.op("Sqrt", variance + epsilon) * scale + bias)
    updates = zip(needed, stored, (mean, variance), strict=False)
    return out.finish(y, *(_running(out, a, b) if wanted else None for wanted, a, b in updates))
