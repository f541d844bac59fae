"""CSPDarknet53, the Mish backbone of YOLOv4, with a classifier head and seeded weights."""

from onnx import ModelProto

from models.common import Net


def build(
    width: int = 32, depths: tuple[int, ...] = (1, 2, 8, 8, 4), size: int = 256
) -> ModelProto:
    net = Net()

    def unit(
        x: str, inputs: int, outputs: int, kernel: int, stride: int = 1, gamma: float = 1.0
    ) -> str:
        weight = net.normal(
            outputs, inputs, kernel, kernel, std=(1.7 / (inputs * kernel**2)) ** 0.5
        )
        x = net.op("Conv", x, weight, pads=[kernel // 2] * 4, strides=[stride] * 2)
        statistics = [
            net.normal(outputs, mean=gamma, std=gamma / 10),
            net.normal(outputs, std=0.2 * gamma),
            net.normal(outputs, std=0.1),
            net.constant(net.rng.uniform(0.7, 1.3, outputs)),
        ]
        return net.op("Mish", net.op("BatchNormalization", x, *statistics))

    x, channels = unit("images", 3, width, 3), width
    for stage, depth in enumerate(depths):
        x, channels = unit(x, channels, 2 * channels, 3, stride=2), 2 * channels
        half = channels // 2 if stage else channels
        side, x = unit(x, channels, half, 1), unit(x, channels, half, 1)
        for _ in range(depth):
            inner = unit(x, half, channels // 2, 1)
            x = net.op("Add", x, unit(inner, channels // 2, half, 3, gamma=0.4))
        x = unit(net.op("Concat", unit(x, half, half, 1), side, axis=1), 2 * half, channels, 1)
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    logits = net.op(
        "Gemm", x, net.normal(channels, 1000, std=channels**-0.5), net.normal(1000, std=0.01)
    )
    return net.model(
        "cspdarknet53", {"images": ["batch", 3, size, size]}, {"logits": (logits, ["batch", 1000])}
    )
