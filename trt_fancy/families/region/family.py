"""The region family's entry in the catalogue."""

from trt_fancy.families.family import Family
from trt_fancy.families.region.body import emit_body
from trt_fancy.families.region.worth import worth
from trt_fancy_plugins.ops.region.op import Region

_IN_REGISTERS = 2048


class Regions(Family[Region]):
    operator = Region

    worth = staticmethod(worth)
    emit_body = staticmethod(emit_body)

    def reads(self, op: Region) -> int:
        """A statistic of one short axis, such as the channels, is found in registers."""
        lengths = [op.program.axes[axis] for axis in op.program.reduced]
        return 1 if len(lengths) == 1 and 0 < lengths[0] <= _IN_REGISTERS else op.program.passes

    def terms(self, op: Region) -> list[str]:
        return list(dict.fromkeys(step.name for step in op.program.statistics.values()))
