"""Models whose sizes vary, with a plugin site between whatever measures and whatever is measured."""

import numpy as np

from tests.support import graphs
from tests.support.graphs import ints, noise

RANGE = {"x": [(1, 8, 9), (2, 8, 20), (3, 8, 41)]}
SIZES = [(2, 20), (1, 9), (3, 41), (1, 40), (3, 10), (2, 23), (1, 31)]
_CONSTANTS = {
    "w": noise(8, 8, 3) / 5,
    "table": noise(1, 8, 30),
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "seven": ints(7),
    "ten": ints(10),
    "passes": np.int64(3),
    "true": np.bool_(True),
    "rest": ints(-1),
    "end": ints(2**62),
    "none": ints(0, 0, 0, 0, 0),
    "scales": np.float32([1, 1, 1.5]),
    "half": 0.5,
    "big": noise(300),
}
_LENGTH = "Shape <start = 2>"
BODIES = {
    "convolutions": "a = Conv <strides = [2]> (x, w); m = Mish(a); b = ConvTranspose <strides = [3]> (m, w); n = Mish(b); c = Conv <pads = [1, 1]> (n, w); y = Add(c, b)",
    "the input's shape": "s = Shape(x); f = Flatten(x); m = Mish(f); t = Tanh(m); n = Mish(t); y = Reshape(n, s)",
    "an inner shape": "a = Conv <strides = [2]> (x, w); s = Shape(a); f = Flatten(a); m = Mish(f); y = Reshape(m, s)",
    "an inner size": "a = Conv(x, w); k = Size(a); r = ReduceMax(a, two); m = Mish(r); c = Cast <to = 1> (k); y = Div(m, c)",
    "a pooling that rounds up": "a = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x); s = Shape(a); f = Flatten(a); m = Mish(f); r = Reshape(m, s); c = Conv(r, w); y = Mish(c)",
    "a fractional resize": "a = Resize(x, , scales); b = Concat <axis = 2> (a, a); m = Mish(b); y = Conv(m, w)",
    "a size from floats": f"l = {_LENGTH} (x); f = Cast <to = 1> (l); h = Mul(f, half); g = Floor(h); k = Cast <to = 7> (g); m = Mish(x); a = Slice(m, zero, k, two); n = Mish(a); y = Slice(n, one, k, two)",
    "padding to a window": f"l = {_LENGTH} (x); r = Mod(l, seven); e = Sub(seven, r); p = Concat <axis = 0> (none, e); a = Pad(x, p); m = Mish(a); y = Slice(m, zero, l, two)",
    "a remainder": f"l = {_LENGTH} (x); r = Mod(l, seven); k = Add(r, one); m = Mish(x); a = Slice(m, zero, k, two); n = Mish(a); y = Neg(n)",
    "a clamped slice": f"l = {_LENGTH} (x); t = Slice(table, zero, l, two); r = ReduceMean(x, two); a = Add(r, t); m = Mish(a); y = Conv(m, w)",
    "a shape through casts": "s = Shape(x); i = Cast <to = 6> (s); f = Flatten(x); m = Mish(f); k = Cast <to = 7> (i); y = Reshape(m, k)",
    "a site on shapes alone": "s = Shape(x); e = Expand(half, s); m = Mish(x); a = Add(m, e); y = Softplus(a)",
    "a slice that may be empty": "s = Slice(x, ten, end, two); j = Concat <axis = 2> (s, x); a = Conv(j, w); m = Mish(a); b = Conv(m, w); n = Mish(b); y = Conv(n, w)",
    "a squeeze in a branch": "m = Mish(x); u = Unsqueeze(m, rest); s = Shape(u); l = Gather(s, rest); c = Equal(l, one); i = If(c) <then_branch = t () => (float[?,?,?] p) { p = Squeeze(u, rest) }, else_branch = e () => (float[?,?,?,?] q) { q = Identity(u) }>; y = Mish(i)",
    "a loop": "m = Mish(x); r = Loop(passes, true, m) <body = b (int64 i, bool go, float[N,8,L] v) => (bool on, float[N,8,L] u) { on = Identity(go); u = Add(v, m) }>; y = Mish(r)",
    "computed weights": "g = Exp(big); r = ReduceMean(x, two); a = Add(r, g); m = Mish(a); y = Mul(m, g)",
}
"""Each gives y, of rank 3."""


def model(name):
    return graphs.model(BODIES[name], "T[N,8,L] x", "T[?,?,?] y", **_CONSTANTS)


def feeds(batch, length, seed=0):
    return {"x": noise(batch, 8, length, seed=seed).astype(np.float32)}


VALUES = graphs.model(
    "m = Mish(x); r = Reshape(m, s); n = Mish(r); c = Cast <to = 1> (s); t = ReduceSum(c); y = Add(n, t)",
    "T[12] x, int64[2] s",
    "T[A,B] y",
)
VALUE_RANGE = {"s": [(1, 1), (3, 4), (12, 12)]}

DETECTIONS = graphs.model(
    "m = Mish(x); g = Greater(m, half); y = NonZero(g)", "T[N,8,L] x", "int64[3,?] y", half=0.5
)

_SPEECH = """e = Conv <pads = [1, 1]> (x, w); h = Mish(e);
    r = Round(durations); i = Cast <to = 7> (r); total = ReduceSum <keepdims = 0> (i);
    frames = Range(start, total, step); l = Shape <start = 2> (h); at = Mod(frames, l);
    g = Gather <axis = 2> (h, at); a = {first}; m = Mish(a); b = ConvTranspose <strides = [2]> (m, w);
    n = Mish(b); mean = ReduceMean(h, two); y = Add(n, mean); encoded = Identity(h)"""


def speech(first="Conv <pads = [1, 1]> (g, w)"):
    """The sum of the durations decides the length of y. `first` reads the repeated frames."""
    return graphs.model(
        _SPEECH.format(first=first),
        "T[N,8,L] x, T[3] durations",
        "T[N,8,?] y, T[N,8,L] encoded",
        **_CONSTANTS,
        start=np.int64(0),
        step=np.int64(1),
    )


def speech_feeds(batch, length, frames):
    return feeds(batch, length, frames % 7) | {"durations": np.float32([frames - 1, 0.2, 0.9])}
