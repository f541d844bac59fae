"""The networks of latent diffusion, with seeded weights."""

from collections.abc import Callable

from onnx import ModelProto

from models.layers import Layers, Value

Norm = Callable[[Layers, Value], Value]
_HEADS = 8


def _residual(net: Layers, x: Value, channels: int, norm: Norm, time: Value | None) -> Value:
    y = net.conv(net.silu(norm(net, x)), channels)
    if time:
        embedding = net.apply("Unsqueeze", net.linear(net.silu(time), channels), net.ints(2, 3))
        y = net.apply("Add", y, embedding.name)
    y = net.conv(net.silu(norm(net, y)), channels)
    return net.apply("Add", x if x.channels == channels else net.conv(x, channels, 1), y.name)


def decoder(
    widths: tuple[int, ...] = (512, 512, 256, 128),
    size: int = 64,
    norm: Norm = Layers.group_norm,
    embedding: int = 0,
) -> ModelProto:
    """Residual blocks, doubled in size between `widths`. By default, Stable Diffusion's VAE
    decoder without its attention. With `embedding`, a time vector of that length joins each."""
    net, inputs = Layers(), {"latent": [4, size, size]}
    time = Value("time", embedding) if embedding else None
    inputs |= {"time": [embedding]} if time else {}
    x = net.conv(Value("latent", 4), widths[0])
    for level, width in enumerate(widths):
        if level:
            x, size = net.conv(net.doubled(x), x.channels), 2 * size
        for _ in range(3 if level else 5):
            x = _residual(net, x, width, norm, time)
    y = net.conv(net.silu(norm(net, x)), 4 if time else 3)
    return net.finished("decoder", inputs, y, size, size)


def _attention(net: Layers, x: Value, context: Value) -> Value:
    def heads(source: Value, *perm: int) -> str:
        split = net.ints(0, 0, _HEADS, x.channels // _HEADS)
        return net.op(
            "Transpose", net.op("Reshape", net.linear(source, x.channels).name, split), perm=perm
        )

    scores = net.op("MatMul", heads(x, 0, 2, 1, 3), heads(context, 0, 2, 3, 1))
    scores = net.op("Mul", scores, net.constant((x.channels // _HEADS) ** -0.5))
    mixed = net.op("MatMul", net.op("Softmax", scores), heads(context, 0, 2, 1, 3))
    mixed = net.op("Transpose", mixed, perm=[0, 2, 1, 3])
    return net.linear(
        Value(net.op("Reshape", mixed, net.ints(0, 0, x.channels)), x.channels), x.channels
    )


def _transformer(net: Layers, x: Value, context: Value, size: int) -> Value:
    y = net.apply("Transpose", net.conv(net.group_norm(x), x.channels, 1), perm=[0, 2, 3, 1])
    y = net.apply("Reshape", y, net.ints(0, size * size, x.channels))
    tokens = net.layer_norm(y)
    y = net.apply("Add", y, _attention(net, tokens, tokens).name)
    y = net.apply("Add", y, _attention(net, net.layer_norm(y), context).name)
    both, half = net.linear(net.layer_norm(y), 8 * x.channels), 4 * x.channels
    value, gate = (
        Value(net.op("Slice", both.name, net.ints(at), net.ints(at + half), net.ints(-1)), half)
        for at in (0, half)
    )
    gated = net.apply("Mul", value, net.gelu(gate).name)
    y = net.apply("Add", y, net.linear(gated, x.channels).name)
    y = net.apply("Reshape", y, net.ints(0, size, size, x.channels))
    y = net.conv(net.apply("Transpose", y, perm=[0, 3, 1, 2]), x.channels, 1)
    return net.apply("Add", y, x.name)


def unet(widths: tuple[int, ...] = (320, 640, 1280, 1280), size: int = 64) -> ModelProto:
    """Stable Diffusion 1.5's UNet, attention included, from the sinusoids of its time step on.

    Layers of one shape share their weights, which keeps the file within protobuf's 2 GiB.
    """
    net, last = Layers(share_weights=True), len(widths) - 1
    inputs = {"latent": [4, size, size], "time": [widths[0]], "text": [77, 768]}
    time = net.linear(net.silu(net.linear(Value("time", widths[0]), widths[-1])), widths[-1])

    def block(x: Value, channels: int, level: int, attends: bool) -> Value:
        x = _residual(net, x, channels, Layers.group_norm, time)
        return _transformer(net, x, Value("text", 768), size >> level) if attends else x

    skips = [net.conv(Value("latent", 4), widths[0])]
    for level, width in enumerate(widths):
        for _ in range(2):
            skips.append(block(skips[-1], width, level, attends=level < last))
        if level < last:
            skips.append(net.conv(skips[-1], width, stride=2))
    x = block(block(skips[-1], widths[-1], last, attends=True), widths[-1], last, attends=False)
    for level, width in reversed(list(enumerate(widths))):
        for _ in range(3):
            x = block(net.joined(x, skips.pop()), width, level, attends=level < last)
        x = net.conv(net.doubled(x), width) if level else x
    return net.finished("unet", inputs, net.conv(net.silu(net.group_norm(x)), 4), size, size)
