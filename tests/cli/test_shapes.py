import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_fancy import FancyError
from trt_fancy.inputs.parsing import parse_shapes
from trt_fancy_plugins.io.tensors import shape_text


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("x:1x3x8", "x"),
        ("x:1X3X8", "x"),
        (" x : 1 x 3 x 8 ", "x"),
        ("x:[1,3,8]", "x"),
        ("x:[1, 3, 8]", "x"),
        ("x=(1, 3, 8)", "x"),
        ("input:0:1x3x8", "input:0"),
        ("'input:0':1x3x8", "input:0"),
        ("gpu_0/data 0:[1x3x8]", "gpu_0/data 0"),
        ("onnx::Conv_0:1x3x8", "onnx::Conv_0"),
    ],
)
def test_spellings(text, name):
    assert parse_shapes([text]) == {name: ((1, 3, 8),) * 3}


def test_ranges_lists_and_scalars():
    assert parse_shapes(["a:[1,3], [2,3],[4,3]", "b:1,2,4,c:[]"]) == {
        "a": ((1, 3), (2, 3), (4, 3)),
        "b": ((1,), (2,), (4,)),
        "c": ((), (), ()),
    }


def test_trtexec_flags():
    assert parse_shapes([], "a:1x3,'b:0':1", "a:2x3,'b:0':2", "a:4x3,'b:0':9") == {
        "a": ((1, 3), (2, 3), (4, 3)),
        "b:0": ((1,), (2,), (9,)),
    }
    assert parse_shapes([], usual="a:2x3") == {"a": ((2, 3),) * 3}


@pytest.mark.parametrize(
    "text",
    ["", "x", "x:", "1x3", "x:1,3,224,224", "x:1x3,2x3", "x:1.5x3", "x:[1,3", "x:Nx3", "x:1,x:1"],
)
def test_refusals(text):
    with pytest.raises(FancyError):
        parse_shapes([text])


@settings(max_examples=1000)
@given(st.text("ax:X,[]()= 019'-/²", max_size=24) | st.text(max_size=12))
def test_any_text_is_read_or_refused(text):
    try:
        profile = parse_shapes([text])
    except FancyError as error:
        assert "shape" in str(error)
    else:
        assert all(isinstance(size, int) for shapes in profile.values() for size in shapes.opt)


@given(
    st.text("ab:/_.0 é", min_size=1).map(str.strip).filter(bool),
    st.lists(st.integers(0, 9999), max_size=5),
)
def test_what_is_printed_can_be_read_back(name, shape):
    assert parse_shapes([f"{name}:{shape_text(shape)}"])[name].opt == tuple(shape)
