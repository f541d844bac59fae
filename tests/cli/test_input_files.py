"""Files of inputs as people write them: each is read, or refused with its cause and the fix."""

import zipfile

import numpy as np
import pytest

from tests.support import graphs
from trt_fancy.inputs.feeds import read_feeds, read_model_feeds
from trt_fancy_plugins import FancyError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{"x": [[1, 2.5]]}', '[{"x": [[1, 25e-1]]}]\r\n'])
def test_json_may_hold_plain_lists(text, encoding, tmp_path):
    (tmp_path / "in.json").write_text(text, encoding)
    np.testing.assert_equal(read_feeds([tmp_path / "in.json"], ["x"]), [{"x": [[1, 2.5]]}])


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("in.json", '{"x": [1, 2,]}', r"not valid JSON \(.*line 1 column.*nested lists"),
        ("in.json", "[[1, 2]]", "does not name its inputs"),
        ("in.json", "[]", "holds no batch"),
        ("in.json", '{"x": [[1, 2], [3]]}', "lists in 'x' differ in length"),
        ("in.json", '{"x": [1, null]}', "'x' holds text, null"),
        ("in.json", '{"x": ["1", "2"]}', "'x' holds text, null"),
        ("in.json", '{"x": {"polygraphy_class": "torch.\\u0054ensor"}}', "torch tensors"),
        (
            "in.py",
            "def load_data():\n    yield {}['img']",
            "line 2 raised KeyError: 'img'. Correct",
        ),
        ("in.py", "def load_data(:", r"SyntaxError: .*line 1\)"),
        ("in.py", "import sys\nsys.exit()", "line 2 raised SystemExit. Correct"),
        ("in.py", "def load():\n    pass", "defines no load_data"),
        ("in.py", "def load_data():\n    pass", "gives no batches. Write one that yields"),
        ("in.py", "def load_data():\n    yield [1]", "is a list. Give dicts"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(name, text, said, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(FancyError, match=f"{name}: .*{said}"):
        read_feeds([tmp_path / name], ["x"])


def test_an_archive_of_torch_is_not_taken_for_arrays(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.pt", "w") as archive:
        archive.writestr("in/data.pkl", b"\x80\x02")
    with pytest.raises(FancyError, match=r"torch\.save.*numpy\.savez"):
        read_feeds([tmp_path / "in.pt"], ["x"])


def test_a_missing_batch_axis_is_blamed_on_the_file(tmp_path):
    np.save(tmp_path / "in.npy", np.ones((3, 8), "f"))
    model = graphs.model("y = Mish(x)", "T[N,3,8] x", "T[N,3,8] y")
    with pytest.raises(FancyError, match=r"in\.npy, 'x' has the shape 3x8.*all 3 axes"):
        read_model_feeds([tmp_path / "in.npy"], model)
