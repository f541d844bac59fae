"""The editable graph, its builder, and the replacements that a site can have."""

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.graphs import model, op_types
from trt_fancy import Options, rewrite
from trt_fancy.families.site import NativeLayers, Site
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting import survey


def test_an_edit_keeps_what_graphsurgeons_export_loses():
    function = '<domain: "local", opset_import: ["" : 18]> F (a) => (b) { b = Neg(a) }'
    original = model("t = local.F(x); u = Add(t, w); y = Relu(u)", extra=function, w=[1.0])
    original.functions[0].overload = original.graph.node[0].overload = "first"
    original.graph.node[1].metadata_props.add(key="line", value="12")
    original.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [1]))
    graph = Graph(walk.copy_of(original))
    graph.remove(last := graph.nodes[-1])
    graph.before(last).emit("Tanh", "u", output="y", name="new")
    original.graph.node[-1].CopyFrom(onnx.helper.make_node("Tanh", ["u"], ["y"], "new"))
    assert graph.save() == original


def test_edges_change_at_once_and_the_nodes_at_the_end_of_the_pass():
    graph = Graph(model("a = Mul(x, w); b = Relu(a); idle = Neg(x); y = Tanh(b)", w=[2.0]))
    last = graph.nodes[-1]
    last.set_input(0, made := graph.before(last).emit("Abs", "x"))
    assert graph.readers(made) == [last] and not graph.readers("b")
    assert [node.op for node in graph.nodes] == ["Mul", "Relu", "Neg", "Tanh"]
    assert [node.op_type for node in graph.save().graph.node] == ["Neg", "Abs", "Tanh"]
    assert not graph.proto.initializer
    assert graph.info(made).shape == graph.info("x").shape


def test_what_only_an_edited_branch_read_is_removed():
    branch = "g () => (T[2] {0}) {{ {0} = Neg(t) }}"
    body = f"t = Relu(x); y = If <then_branch = {branch.format('a')}, else_branch = {branch.format('b')}> (c)"
    graph = Graph(model(body.replace("T[", "float["), "T[2] x, bool c", "T[2] y"))
    for scope in graph.subgraphs(graph.nodes[-1]):
        scope.nodes[0].set_input(0, "x")
    assert [node.op_type for node in graph.save().graph.node] == ["If"]
    onnx.checker.check_model(graph.model, full_check=True)


@pytest.mark.parametrize("opset", [9, 10, 11, 13, 18, 22])
def test_the_builder_writes_arguments_as_the_opset_has_them(opset):
    graph = Graph(model("y = Neg(x)", "T[2,3] x", "T[2,1] y", opset=opset))
    graph.remove(*graph.nodes)
    out = graph.at_end()
    t = out.emit("Pad", "x", pads=[0, 1, 0, 0], value=9.0)
    t = out.emit("Clip", out.emit("Slice", t, starts=[0], ends=[2], axes=[1]), max=5.0)
    t = out.emit("ReduceSum", out.emit("Unsqueeze", t, axes=[1]), axes=[2], keepdims=0)
    out.emit("ReduceMean", t, axes=[1], output="y")
    onnx.checker.check_model(graph.save(), full_check=True)
    (y,) = graphs.run(graph.model, {"x": np.float32([[1, 2, 3], [7, 8, 9]])})
    assert y.tolist() == [[6], [10]]


def test_a_site_with_two_outputs_can_become_standard_layers(monkeypatch):
    """Its first output is read before its last node, so the replacement has to move up."""

    def find_sites(root):
        def emit(out):
            return out.emit("Abs", doubled := out.emit("Add", "x", "x")), doubled

        nodes = [root.producer("d"), root.producer("a")]
        return [Site(root, nodes, nodes[0], "abs", native=[NativeLayers(emit)], more_outputs=["d"])]

    monkeypatch.setattr(survey, "find_sites", find_sites)
    original = model("d = Mul(x, two); t = Tanh(d); a = Abs(d); y = Sub(t, a)", two=2.0)
    result = rewrite(original, Options(sites="all", no_python=True))
    graphs.assert_same(original, result.model, None, 1e-6)
    assert result.replaced == {("", "native::a")} and not result.plugin_nodes
    assert "Mul" not in op_types(result) and not result.model.graph.initializer
