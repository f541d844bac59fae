"""Image networks with run-time statistics, and seeded weights."""

from onnx import ModelProto

from models.layers import Layers, Value


def convnext_v2(
    width: int = 96, depths: tuple[int, ...] = (3, 3, 9, 3), size: int = 224
) -> ModelProto:
    """ConvNeXt V2-T: GELU and global response norm in every block."""
    net = Layers()
    x = net.channel_layer_norm(net.conv(Value("images", 3), width, 4, stride=4))
    for stage, depth in enumerate(depths):
        if stage:
            x = net.conv(net.channel_layer_norm(x), 2 * x.channels, 2, stride=2)
        for _ in range(depth):
            y = net.conv(x, x.channels, 7, group=x.channels)
            y = net.layer_norm(net.apply("Transpose", y, perm=[0, 2, 3, 1]))
            y = net.response_norm(net.gelu(net.linear(y, 4 * x.channels)))
            y = net.apply("Transpose", net.linear(y, x.channels), perm=[0, 3, 1, 2])
            x = net.apply("Add", x, y.name)
    x = net.layer_norm(net.apply("Flatten", net.apply("GlobalAveragePool", x)))
    return net.finished("convnext_v2", {"images": [3, size, size]}, net.linear(x, 1000))


def style_transfer(
    width: int = 32, depth: int = 5, size: tuple[int, int] = (720, 1280)
) -> ModelProto:
    """Johnson's feed-forward network, with instance norm and reflected padding."""
    net = Layers()

    def conv(x: Value, channels: int, kernel: int = 3, stride: int = 1) -> Value:
        pads = net.ints(*[0, 0, kernel // 2, kernel // 2] * 2)
        x = net.apply("Pad", x, pads, mode="reflect")
        return net.conv(x, channels, kernel, stride, pads=[0] * 4)

    def unit(x: Value, channels: int, kernel: int = 3, stride: int = 1) -> Value:
        return net.apply("Relu", net.instance_norm(conv(x, channels, kernel, stride)))

    x = unit(Value("images", 3), width, 9)
    x = unit(unit(x, 2 * width, stride=2), 4 * width, stride=2)
    for _ in range(depth):
        x = net.apply("Add", net.instance_norm(conv(unit(x, x.channels), x.channels)), x.name)
    x = unit(net.doubled(unit(net.doubled(x), 2 * width)), width)
    return net.finished("style_transfer", {"images": [3, *size]}, conv(x, 3, 9), *size)


def resnet_gn(
    width: int = 64, depths: tuple[int, ...] = (3, 4, 6, 3), size: int = 224
) -> ModelProto:
    """ResNet-50 with group norm in place of batch norm."""
    net = Layers()

    def unit(x: Value, channels: int, kernel: int, stride: int = 1) -> Value:
        return net.apply("Relu", net.group_norm(net.conv(x, channels, kernel, stride)))

    x = unit(Value("images", 3), width, 7, stride=2)
    x = net.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        inner = width << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            y = unit(unit(x, inner, 1), inner, 3, stride)
            y = net.group_norm(net.conv(y, 4 * inner, 1), gamma=0.4)
            x = x if block else net.group_norm(net.conv(x, 4 * inner, 1, stride))
            x = net.apply("Relu", net.apply("Add", y, x.name))
    x = net.apply("Flatten", net.apply("GlobalAveragePool", x))
    return net.finished("resnet_gn", {"images": [3, size, size]}, net.linear(x, 1000))


def nnunet(widths: tuple[int, ...] = (32, 64, 128, 256, 320, 320), size: int = 128) -> ModelProto:
    """nnU-Net's 3-D network: instance norm and LeakyReLU after every convolution."""
    net = Layers(dimensions=3)

    def stage(x: Value, channels: int, first_stride: int = 1) -> Value:
        for stride in (first_stride, 1):
            x = net.apply("LeakyRelu", net.instance_norm(net.conv(x, channels, stride=stride)))
        return x

    skips = [stage(Value("volume", 4), widths[0])]
    for width in widths[1:]:
        skips.append(stage(skips[-1], width, first_stride=2))
    x = skips.pop()
    for skip in reversed(skips):
        # Each random layer magnifies rounding. At full gain, even plain FP16 fails `compare`.
        x = stage(net.joined(net.conv_transpose(x, skip.channels, gain=1 / 8), skip), skip.channels)
    return net.finished("nnunet", {"volume": [4, *[size] * 3]}, net.conv(x, 4, 1), *[size] * 3)
