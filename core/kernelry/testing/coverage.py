"""What a check did not reach, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import DType
from kernelry.engine.execution.device import Device
from kernelry.engine.registry.kernels import Registration
from kernelry.testing.cases import Case


@dataclass
class Coverage:
    """For one op: the dtypes in which each registration has run on arrays with elements."""

    name: str
    device: Device
    kernels: Sequence[Registration]  # in the order in which they are tried
    cases: Sequence[Case]
    ran: set[tuple[int, DType]] = field(default_factory=set)
    without_oracle: set[DType] = field(default_factory=set)

    def offered(self, place: int) -> list[DType]:
        """The dtypes of the cases that only its `supports` could keep from a registration."""
        kernel, newer = self.kernels[place], self.kernels[:place]
        found = {
            case.dtype
            for case in self.cases
            if case.has_elements
            and self._fits(kernel, case)
            and not any(k.supports is None and self._fits(k, case) for k in newer)
        }
        return [dtype for dtype in dtypes.ALL if dtype in found]

    def missed(self, place: int) -> list[DType]:
        return [dtype for dtype in self.offered(place) if (place, dtype) not in self.ran]

    def gaps(self) -> Iterator[str]:
        for place, kernel in enumerate(self.kernels):
            which = "the kernel"
            if len(self.kernels) > 1:
                which = f"registration {len(self.kernels) - place} of {len(self.kernels)}"
            if gap := self._gap(place, kernel):
                yield f"no sample reaches {which}{gap}"

    def _gap(self, place: int, kernel: Registration) -> str | None:
        if not self.cases:
            return (
                f", since {self.name} declares none. Pass samples= to register_op, "
                "or to register_kernel."
            )
        if not any(case.has_elements and self._fits(kernel, case) for case in self.cases):
            return (
                f", since {self.name} has none with elements that this device takes in "
                f"{_names(kernel.dtypes)}. Mend its dtypes=, which for integers must list those of "
                "indices and conditions too, or pass register_kernel(..., samples=)."
            )
        missed = self.missed(place)
        # One that names no dtypes may choose them in `supports`.
        is_open = len(kernel.dtypes) == len(dtypes.ALL)
        if not missed or (is_open and missed != self.offered(place)):
            return None
        where = "" if is_open else f" in {_names(missed)}"
        if self.without_oracle.issuperset(missed):
            return (
                f"{where}, since there is nothing to compare with. Give {self.name} a "
                "decomposition or a kernel on 'reference' that takes the same dtypes."
            )
        return (
            f"{where}, since its `supports` declines all that have elements. Pass "
            "register_kernel(..., samples=) a function that yields calls which it takes"
            + ("." if missed == self.offered(place) else ", or leave these out of its dtypes=.")
        )

    def _fits(self, kernel: Registration, case: Case) -> bool:
        specs = case.request.inputs, case.request.outputs
        too_wide = case.dtype == dtypes.float64 and not self.device.backend.has_float64
        return kernel.refused_dtype(*specs) is None and (kernel.overrides or not too_wide)


def _names(chosen: frozenset[DType] | list[DType]) -> str:
    return ", ".join(dtype.name for dtype in dtypes.ALL if dtype in chosen) or "no dtype"
