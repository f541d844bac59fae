"""The kernels that TensorRT made of a network, from its own layer list."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from trt_fancy_plugins.errors import MachineError
from trt_fancy_plugins.trt.flavour import flavour

Kind = Literal["kernel", "copy", "plugin"]

_PLUGINS = ("custom_layer", "PluginV3")
_LAUNCH_NOTHING = ("NoOp", "Constant", "shape_call", "signal", "wait", "TrainStation")
_COPIES = ("Reformat", "Shuffle", "memcpy")
# A generated kernel is named after its operations, each cut to four letters.
_ONLY_MOVES = re.compile(r"__myl_(Move|Tran|Resh|Slic|Conc|Repl)+_")
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=\w*[^]]?\[ONNX Layer|\w*\s*$)")
_OUTPUTS = re.compile(r"\], Outputs: \[(.*?)\], TacticName: ")
_LOGGED = re.compile(r"^Name: (.*?), LayerType: ([^,]+),.*?(?:Metadata: (.*))?$", re.MULTILINE)


@dataclass(frozen=True)
class Layer:
    """One kernel that an engine launches."""

    name: str
    kind: Kind
    """A copy only moves data: it transposes, pads, slices or concatenates."""
    nodes: list[str]
    """The ONNX nodes that it runs, as far as TensorRT says."""


def _layers(rows: list[tuple[str, str, str]]) -> list[Layer]:
    def kind(name: str, layer_type: str) -> Kind:
        if layer_type in _PLUGINS:
            return "plugin"
        return "copy" if layer_type in _COPIES or _ONLY_MOVES.match(name) else "kernel"

    return [
        Layer(name, kind(name, layer_type), _NODE.findall(origin))
        for name, layer_type, origin in rows
        if layer_type not in _LAUNCH_NOTHING
    ]


def from_log(listing: str) -> list[Layer]:
    """Reads what TensorRT-RTX's builder logs under "Layers:", for which it needs no GPU."""
    return _layers(_LOGGED.findall(listing))


def unwritten(listing: str, outputs: Iterable[str]) -> list[str]:
    """The `outputs` that no layer in the builder's list writes."""
    written = "".join(_OUTPUTS.findall(listing))
    return [name for name in outputs if listing and f"{{ Name: {name}, " not in written]


def from_inspector(information: str) -> list[Layer]:
    """Reads an engine inspector's JSON. An engine built without details gives only names."""
    try:
        listed = json.loads(information)["Layers"]
        entries = [entry if isinstance(entry, dict) else {"Name": entry} for entry in listed]
        return _layers(
            [(e["Name"], e.get("LayerType", ""), e.get("Metadata", "")) for e in entries]
        )
    except (ValueError, LookupError, TypeError) as error:
        raise MachineError(
            f"{flavour().label} gave a list of the engine's layers that cannot be read ({error}). "
            "The engine itself is not affected."
        ) from error


def of_engine(engine: Any) -> list[Layer]:
    """Lists the layers of an engine that is loaded on a GPU."""
    if flavour().is_lean:
        raise MachineError(
            f"{flavour().label} cannot list an engine's layers. Keep the engine's .json beside it, "
            "or: pip install tensorrt"
        )
    as_json = flavour().module.LayerInformationFormat.JSON
    return from_inspector(engine.create_engine_inspector().get_engine_information(as_json))
