"""Lets one of TensorRT's known faults happen."""

from trt_fancy.engine import faults


def switch_off(monkeypatch, name):
    others = [fault for fault in faults.FAULTS if fault.name != name]
    assert len(others) == len(faults.FAULTS) - 1
    monkeypatch.setattr(faults, "FAULTS", others)
