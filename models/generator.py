"""A StyleGAN2-style generator with seeded weights: modulation, demodulation, noise,
bias, gain, clamp."""

from onnx import ModelProto

from models.common import Net


def build(
    latent: int = 512, channels: tuple[int, ...] = (512, 512, 512, 256, 128, 64, 32)
) -> ModelProto:
    net = Net()

    def activate(x: str, bias: str) -> str:
        x = net.op("LeakyRelu", net.op("Add", x, bias), alpha=0.2)
        x = net.op("Mul", x, net.constant(2**0.5))
        return net.op("Clip", x, net.constant(-256), net.constant(256))

    def per_sample(x: str) -> str:
        return net.op("Unsqueeze", x, net.ints(2, 3))

    def modulated(x: str, inputs: int, outputs: int, kernel: int, demodulate: bool) -> str:
        style = net.op(
            "Gemm",
            w,
            net.normal(latent, inputs, std=0.5 * latent**-0.5),
            net.constant([1] * inputs),
        )
        weight = (
            net.rng.standard_normal((outputs, inputs, kernel, kernel)) / (inputs * kernel**2) ** 0.5
        )
        x = net.op(
            "Conv",
            net.op("Mul", x, per_sample(style)),
            net.constant(weight),
            pads=[kernel // 2] * 4,
        )
        if not demodulate:
            return x
        energy = net.op(
            "MatMul", net.op("Mul", style, style), net.constant((weight**2).sum((2, 3)).T)
        )
        root = net.op("Sqrt", net.op("Add", energy, net.constant(1e-8)))
        return net.op("Mul", x, per_sample(net.op("Reciprocal", root)))

    def layer(x: str, inputs: int, outputs: int, size: int) -> str:
        x = net.op(
            "Add", modulated(x, inputs, outputs, 3, True), net.normal(1, 1, size, size, std=0.1)
        )
        return activate(x, net.normal(1, outputs, 1, 1, std=0.1))

    def doubled(x: str) -> str:
        return net.op("Resize", x, "", net.constant([1, 1, 2, 2]), mode="nearest")

    power = net.op("ReduceMean", net.op("Mul", "latent", "latent"), net.ints(1))
    w = net.op("Div", "latent", net.op("Sqrt", net.op("Add", power, net.constant(1e-8))))
    for _ in range(4):
        w = activate(
            net.op("MatMul", w, net.normal(latent, latent, std=latent**-0.5)),
            net.normal(latent, std=0.1),
        )

    x, previous, image = net.normal(1, channels[0], 4, 4), channels[0], ""
    for level, width in enumerate(channels):
        size = 4 << level
        if level:
            x = layer(doubled(x), previous, width, size)
        x, previous = layer(x, width, width, size), width
        rgb = net.op("Add", modulated(x, width, 3, 1, False), net.normal(1, 3, 1, 1, std=0.1))
        image = net.op("Add", doubled(image), rgb) if level else rgb
    return net.model(
        "generator", {"latent": ["batch", latent]}, {"image": (image, ["batch", 3, size, size])}
    )
