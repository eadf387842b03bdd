"""How the work-items of a work-group team up for a reduction. See `team.cl`."""

from typing import NamedTuple

from kernelry_gpu.encoder import LARGEST_GROUP, Encoder
from kernelry_gpu.layout import DType, ceil_div, power_of_two
from kernelry_gpu.sources import Source, source

# So many columns side by side make a GPU's reads as wide as they get.
_WIDEST = 32
# A member with fewer steps would spend its time at the barriers.
_FEWEST_STEPS = 4


class Teams(NamedTuple):
    size: int
    across: int
    columns: int

    def argument(self, lines: int) -> tuple[int, ...]:
        return *self, lines

    def items(self, lines: int) -> int:
        return lines * ceil_div(self.columns, self.across) * self.across * self.size


def team_source(
    encoder: Encoder, *templates: str, dtype: DType, lanes: int, **macros: object
) -> Source:
    most = 0 if encoder.tuning.coarse else LARGEST_GROUP
    return source("team", *templates, dtype=dtype, lanes=lanes, TEAMS=most, **macros)


def teams_for(encoder: Encoder, program: Source, steps: int, columns: int = 1) -> Teams:
    group = encoder.group_for(program)
    across = min(power_of_two(columns), _WIDEST, group)
    return Teams(min(power_of_two(steps // _FEWEST_STEPS), group // across), across, columns)
