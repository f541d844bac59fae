"""Mish between convolutions, among the layers that real models put around it."""

from tests.support import graphs
from tests.support.graphs import ints, noise


def between_convolutions(
    body, channels=16, rank=4, batch=2, reads=None, inputs="", opset=20, **constants
):
    """`body` makes z, of `reads` channels, from the convolutions' results i and a.

    CONV in it keeps the size, as with the weights w.
    """
    kernel = [3] * (rank - 2)

    def weights(outputs, depth, seed):
        return noise(outputs, depth, *kernel, seed=seed) / (depth * 3 ** (rank - 2)) ** 0.5

    text = f"i = CONV(x, w0); a = CONV(i, w1); {body}; y = CONV(z, w2)"
    return graphs.model(
        text.replace("CONV", f"Conv <pads = {[1] * 2 * len(kernel)}> "),
        f"T[{batch},8,{','.join(map(str, (6, 10, 4)[: rank - 2]))}] x{inputs}",
        f"T[{','.join('?' * rank)}] y",
        opset=opset,
        w0=weights(channels, 8, 0),
        w1=weights(channels, channels, 1),
        w2=weights(8, reads or channels, 2),
        **({"w": weights(channels, channels, 3)} if "w)" in body or "w," in body else {}),
        **constants,
    )


def case(body, **keywords):
    return {"body": body, **keywords}


SQUEEZE = "h = Conv(g, k); v = Sigmoid(h); z = Mul(m, v)"
RESIDUALS = "m = Mish(a); d = CONV(m, w); s = Add(d, m); n = Mish(s); e = CONV(n, w); z = Add(e, n)"

COPY_FREE = {
    "per-channel operands": case("s = Mul(a, b); t = Add(s, b); z = Mish(t)", b=noise(16, 1, 1)),
    "a full-size constant": case("s = Add(a, b); z = Mish(s)", b=noise(1, 16, 6, 10)),
    "noise": case("s = Add(a, b); z = Mish(s)", b=noise(1, 1, 6, 10)),
    "a full-size input": case("s = Add(a, e); z = Mish(s)", inputs=", T[2,16,6,10] e"),
    "residuals": case(RESIDUALS),
    "residuals in 1-D": case(RESIDUALS, rank=3),
    "residuals in 3-D": case(RESIDUALS, rank=5),
    "odd residuals": case(
        "m = Mish(a); d = CONV(m, w, b); s = Add(d, m); z = Mish(s)", channels=7, b=noise(7)
    ),
    "odd, transposed": case(
        "d = ConvTranspose <strides = [2, 2]> (a, w, b); m = Mish(d); z = ConvTranspose(m, w)",
        channels=7,
        b=noise(7),
    ),
    "depthwise": case(
        "d = Conv <group = 16> (a, k); m = Mish(d); z = Conv <group = 16> (m, k)",
        k=noise(16, 1, 3, 3) / 3,
    ),
    "pooling": case("m = Mish(a); p = MaxPool <kernel_shape = [2, 2]> (m); z = Mish(p)"),
    "squeeze and excite": case(
        f"m = Mish(a); g = GlobalAveragePool(m); {SQUEEZE}", k=noise(16, 16, 1, 1)
    ),
    "a mean": case(
        f"m = Mish(a); g = ReduceMean(m, axes); {SQUEEZE}", k=noise(16, 16, 1, 1), axes=ints(-1, 2)
    ),
    "upsampling": case('m = Mish(a); r = Resize(m, "", by); z = Mish(r)', by=[1, 1, 2, 3]),
    "a wide 1x1": case(
        "m = Mish(a); d = Conv(m, k, b); z = Mish(d)",
        channels=256,
        k=noise(256, 256, 1, 1) / 16,
        b=noise(256),
    ),
    "a wide 1x1 in 1-D": case(
        "m = Mish(a); d = Conv(m, k, b); z = Mish(d)",
        channels=256,
        rank=3,
        k=noise(256, 256, 1) / 16,
        b=noise(256),
    ),
    "already channels-last": case(
        "t = Transpose <perm = [0, 2, 3, 1]> (a); m = Mish(t); z = Transpose <perm = [0, 3, 1, 2]> (m)"
    ),
}

WITH_MOVES = {
    "concatenation": case("m = Mish(a); z = Concat <axis = 1> (m, i)", reads=32),
    "concatenation of rows": case("m = Mish(a); z = Concat <axis = -2> (i, m, m)"),
    "split": case(
        "m = Mish(a); p, q = Split <axis = 1, num_outputs = 2> (m); z = Mul(p, q)", reads=8
    ),
    "slice": case(
        "m = Mish(a); z = Slice(m, from, to, axes)",
        reads=8,
        to=ints(12, 9),
        axes=ints(1, -1),
        **{"from": ints(4, 2)},
    ),
    "padding": case(
        'm = Mish(a); z = Pad <mode = "reflect"> (m, by)', by=ints(0, 0, 1, 2, 0, 0, 3, 0)
    ),
    "resizing to a computed size": case(
        'm = Mish(a); s = Shape(m); t = Mul(s, by); z = Resize <mode = "linear"> (m, "", "", t)',
        by=ints(1, 1, 2, 3),
    ),
    "a mean over channels": case(
        "m = Mish(a); g = ReduceMean(m, axes); z = Sub(m, g)", axes=ints(1)
    ),
    "a mean that drops axes": case(
        "m = Mish(a); g = ReduceMean <keepdims = 0> (m, axes); u = Unsqueeze(g, axes); z = Sub(m, u)",
        axes=ints(2, 3),
    ),
    "a mean that drops the rows": case(
        "m = Mish(a); g = ReduceMean <keepdims = 0> (m, axes); u = Unsqueeze(g, axes); z = Sub(m, u)",
        axes=ints(2),
    ),
    "operands of lower rank": case(
        "m = Mish(a); p = Max(m, b); q = Min(p, c); z = Add(q, m)", b=noise(10), c=noise(6, 1)
    ),
    "an odd count beside a sum": case(
        "m = Mish(a); g = ReduceSum(m, axes); z = Sub(m, g)", channels=7, axes=ints(1)
    ),
    "group norm": case(
        "n = GroupNormalization <num_groups = 4> (a, b, b); z = Mish(n)", opset=21, b=noise(16)
    ),
    "an old opset": case(
        "p = Softplus(a); m = Tanh(p); g = GlobalMaxPool(m); s = ReduceSum <axes = [1]> (m); t = Max(m, s, b); z = Div(t, g)",
        opset=11,
        b=noise(16, 1, 1),
    ),
}
"""TensorRT would run these moves inside its own activation kernel, or has copies of its own."""
