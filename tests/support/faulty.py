"""A stand-in for a GPU: ONNX Runtime in real 16 bits, with a fault that a test chooses."""

from contextlib import contextmanager

from trt_fancy.checking.checked import checked
from trt_fancy.checking.checker import Candidate, CheckingGpu
from trt_fancy.checking.reference import Reference
from trt_fancy.comparison.case import on_cpu, open_reference
from trt_fancy.graph import walk
from trt_fancy.graph.inline import without_plugins
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.rewrite import rewrite


@contextmanager
def judging(original, options, *batches):
    """The FP16 check's reference, with these batches, and the runner of the original."""
    with open_reference(original, options.profile(original))[1] as runner:
        reference = Reference(original, runner, "fp16")
        reference.add(batches)
        yield reference, runner


def fusing(first, second, dtypes=("float16",), size=None):
    """Like a wrong fused kernel: it shows only where nothing else sees the value between."""

    def is_wrong(node, scope):
        maker = scope.producer(node.sources[0]) if node.op == second else None
        info = scope.info(node.output)
        is_fused = maker and maker.op == first and scope.sole_reader(maker.output)
        return is_fused and info.dtype in dtypes and size in (None, info.sizes[0])

    return is_wrong


def in_fp16(op_type):
    return lambda node, scope: node.op == op_type and scope.info(node.output).dtype == "float16"


def _spoilt(model, is_wrong, shapes):
    """The results of the wrong nodes are doubled."""
    graph = Graph(walk.copy_of(model), shapes)
    for node in [node for node in graph.nodes if is_wrong(node, graph)]:
        name, after = node.output, graph.after(node)
        two = after.constant(2, graph.info(name).dtype)
        node.set_outputs([f"{name}.right", *node.proto.output[1:]])
        after.emit("Mul", node.output, two, output=name)
    return graph.save()


class Device:
    def __init__(self, is_wrong=lambda node, scope: False):
        self._is_wrong, self.builds, self.made = is_wrong, 0, []

    def open(self, model, profile):
        self.builds += 1
        runner = on_cpu(without_plugins(model), profile)

        def infer(feeds):
            shapes = {name: array.shape for name, array in feeds.items()}
            with on_cpu(_spoilt(model, self._is_wrong, shapes), profile) as spoilt:
                return spoilt.infer(feeds)

        runner._infer = infer
        return runner

    def checked(self, model, options, inputs=(), opener=None):
        def make(own):
            self.made.append(result := rewrite(model, own))
            return Candidate(result, result, [lambda: opened(result.model, own.profile(model))])

        opened = opener or self.open
        return checked(model, options, inputs, make, CheckingGpu("stand-in", self.open))
