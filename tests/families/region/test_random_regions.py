"""Random graphs of pointwise maths, reductions, views and slices keep their values."""

import math

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import graphs, stages
from trt_fancy import Options, rewrite
from trt_fancy.graph import walk


class RandomGraph:
    """Sizes repeat, so that a mistaken axis still fits. The batch is dynamic if `is_dynamic`."""

    def __init__(self, seed, is_dynamic):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], []
        self.shapes = {"x": (2, 4, 4, 6), "w": (2, 4, 4, 6)}
        self.is_dynamic = is_dynamic
        steps = [self.unary, self.binary, self.binary, self.binary, self.normalise, self.reduce]
        steps += [self.transpose, self.reshape, self.part, self.barrier]
        for _ in range(16):
            self.rng.choice(steps)(self.pick())

    def pick(self, fits=lambda shape: True):
        names = [name for name, shape in self.shapes.items() if fits(shape)]
        return names[-min(self.rng.geometric(0.45), len(names))]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, inputs, shape, **attributes):
        self.nodes.append(
            helper.make_node(op, inputs, [name := f"t{len(self.nodes)}"], **attributes)
        )
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def unary(self, x):
        self.add(
            str(self.rng.choice(["Tanh", "Sin", "Softplus", "Abs", "Erf"])), [x], self.shapes[x]
        )

    def binary(self, x):
        own = self.shapes[x]

        def fits(shape):
            pairs = zip(shape[::-1], own[::-1], strict=False)
            return len(shape) == len(own) and all(a == b or 1 in (a, b) for a, b in pairs)

        if self.rng.random() < 0.3:
            shape = [n if at and self.rng.random() < 0.5 else 1 for at, n in enumerate(own)]
            y = self.constant(self.rng.normal(size=shape).astype("f"))
        else:
            shape = self.shapes[y := self.pick(fits)]
        op = str(self.rng.choice(["Add", "Mul", "Sub", "Max"]))
        self.add(op, [x, y][:: self.rng.choice([1, -1])], np.broadcast_shapes(own, shape))

    def reduce(self, x, keeps=None):
        shape = self.shapes[x]
        axes = [at for at in range(1, len(shape)) if self.rng.random() < 0.5] or [len(shape) - 1]
        if keeps is None:
            keeps = len(shape) - len(axes) < 2 or self.rng.random() < 0.7
        left = [1 if at in axes else n for at, n in enumerate(shape) if keeps or at not in axes]
        op = str(self.rng.choice(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"]))
        return self.add(op, [x, self.constant(axes)], left, keepdims=int(keeps))

    def normalise(self, x):
        self.add("Sub", [x, self.reduce(x, keeps=True)], self.shapes[x])

    def transpose(self, x):
        order = [0, *(1 + self.rng.permutation(len(self.shapes[x]) - 1)).tolist()]
        self.add("Transpose", [x], [self.shapes[x][at] for at in order], perm=order)

    def reshape(self, x):
        count, sizes = math.prod(self.shapes[x][1:]), []
        for _ in range(self.rng.integers(3)):
            sizes.append(int(self.rng.choice([n for n in (1, 2, 3, 4, 16) if count % n == 0])))
            count //= sizes[-1]
        self.add("Reshape", [x, self.constant([0, *sizes, -1])], [2, *sizes, count])

    def part(self, x):
        shape = list(self.shapes[x])
        axis = int(self.rng.integers(1, len(shape)))
        start, shape[axis] = int(self.rng.integers(shape[axis] // 2 + 1)), max(shape[axis] // 2, 1)
        bounds = [self.constant([n]) for n in (start, start + shape[axis], axis)]
        self.add("Slice", [x, *bounds], shape)

    def barrier(self, x):
        self.add("Softmax", [x], self.shapes[x])

    def model(self):
        def declared(name):
            batch = "n" if self.is_dynamic else 2
            return helper.make_tensor_value_info(name, 1, [batch, *self.shapes[name][1:]])

        read = {name for node in self.nodes for name in node.input}
        made = [node.output[0] for node in self.nodes]
        outputs = [name for name in made if name not in read or self.rng.random() < 0.1]
        inputs = [name for name in "xw" if name in read]
        ends = [list(map(declared, names)) for names in (inputs, outputs)]
        graph = helper.make_graph(self.nodes, "random", *ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def check(seed, backend=None):
    model = RandomGraph(seed, is_dynamic=seed % 2).model()
    feeds = graphs.random_inputs(model, spread=1, size=3)
    result = rewrite(model, graphs.REGIONS)
    graphs.assert_same(model, result.model, feeds, 1e-3)
    shapes = {name: [(1, *a.shape[1:]), a.shape, a.shape] for name, a in feeds.items() if seed % 2}
    got = stages.run_stages(stages.cut_for(result.model, shapes), feeds, backend)
    for own, true in zip(got.values(), graphs.run(model, feeds), strict=True):
        np.testing.assert_allclose(own, true, rtol=1e-3, atol=1e-3)
    onnx.checker.check_model(rewrite(model, Options("fp16", "all")).model, full_check=True)
    return sum(map(walk.is_region, result.model.graph.node))


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_bodies_and_stages_keep_the_values(first):
    assert sum(check(seed) for seed in range(first, first + 10)) >= 10


def test_kernels_keep_the_values(backend):
    assert sum(check(seed, backend) for seed in range(100, 108)) >= 8
