"""ONNX's own node test cases, through `rewrite` and ONNX Runtime."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.support import graphs
from trt_fancy import rewrite
from trt_fancy.graph import walk
from trt_fancy_plugins.formulas.table import BUILT_IN

OPERATORS = sorted({row.onnx_op for row in BUILT_IN if row.onnx_op} | {"BatchNormalization"})


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    loaded = {}
    for case in cases:
        if case.model:
            loaded[case.name] = (case.model, *case.data_sets[0])
        else:
            folder = Path(case.model_dir)
            files = (
                sorted(folder.glob(f"test_data_set_0/{side}_*.pb")) for side in ("input", "output")
            )
            loaded[case.name] = (onnx.load(folder / "model.onnx"), *files)
    return loaded


def as_array(value):
    value = onnx.load_tensor(value) if isinstance(value, Path) else value
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def cases_of(operator):
    """Each with its `_expanded` forms, and with every input but the first frozen."""
    plain = [
        n
        for n, (m, *_) in all_cases().items()
        if [node.op_type for node in m.graph.node] == [operator] and "_expanded" not in n
    ]
    for name, (model, inputs, outputs) in all_cases().items():
        if name.split("_expanded")[0] in plain and "training" not in name:
            model, inputs = walk.copy_of(model), list(map(as_array, inputs))
            exponents_vary = operator == "Pow" and inputs[1].size > 1
            if (
                inputs[0].dtype in (np.float32, np.float16)
                and inputs[0].ndim
                and not exponents_vary
            ):
                for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
                    model.graph.initializer.append(numpy_helper.from_array(array, value.name))
                del model.graph.input[1:]
                model.ir_version = 10
                yield name, model, inputs[0], as_array(outputs[0])


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(operator):
    checked = 0
    for name, model, x, expected in cases_of(operator):
        if [node.op_type for node in model.graph.node] == [
            "Identity"
        ]:  # Clip without bounds, expanded
            continue
        new = rewrite(model, graphs.ALL).model
        assert [walk.is_plugin(node) for node in new.graph.node] == [True], name
        onnx.checker.check_model(new, full_check=True)
        # The cases may be at an opset that ONNX Runtime has yet to release. The body is
        # the same at 22.
        for owner in (new, *new.functions):
            owner.opset_import[0].version = min(owner.opset_import[0].version, 22)
        (got,) = graphs.run(new, {new.graph.input[0].name: x})
        np.testing.assert_allclose(
            got, expected, rtol=1e-3, atol=1e-6 if x.dtype == np.float32 else 1e-3, err_msg=name
        )
        checked += 1
    assert checked
