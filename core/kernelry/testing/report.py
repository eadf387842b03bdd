"""What the conformance suite found."""

from dataclasses import dataclass

from typing_extensions import override


@dataclass(frozen=True)
class Failure:
    """One failing call: its inputs' total `size`, the `problem`, and `code` that repeats it."""

    size: int
    problem: str
    code: str


@dataclass(frozen=True)
class KernelResult:
    """One kernel's samples. `declined` ones did not run, and `failures` are smallest first.

    A sample counts once, in however many dtypes it ran. `unchecked` says what none reached.
    """

    name: str
    passed: int
    declined: int
    failures: tuple[Failure, ...]
    compiled: bool = False
    unchecked: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        """The word for the report: ok, FAILED, or unchecked with the reason."""
        if self.failures:
            return "FAILED"
        if self.passed:
            return "unchecked: not all reached" if self.unchecked else "ok"
        return "unchecked: all declined" if self.declined else "unchecked: no samples"


@dataclass(frozen=True)
class Report:
    """True if every kernel is ok. Prints as a table, then what is wrong with each."""

    backend: str
    kernels: tuple[KernelResult, ...]

    def __bool__(self) -> bool:
        return all(kernel.verdict == "ok" for kernel in self.kernels)

    @override
    def __repr__(self) -> str:
        if not self.kernels:
            return f"Backend {self.backend!r} has no kernels to check."
        width = max(len(name) for name in ("kernel", *map(_label, self.kernels)))
        lines = [f"{'kernel':{width}}  passed  failed  declined  on {self.backend!r}"]
        lines += [
            f"{_label(k):{width}}  {k.passed:6}  {len(k.failures):6}  {k.declined:8}  {k.verdict}"
            for k in self.kernels
        ]
        for kernel in self.kernels:
            for failure in kernel.failures[:1]:
                lines += ["", f"{_label(kernel)}: {failure.problem}"]
                lines += ["The smallest failing call:", ""]
                lines += [f"    {line}" for line in failure.code.splitlines()]
            for reason in kernel.unchecked:
                lines += ["", f"{_label(kernel)}: {reason}"]
        return "\n".join(lines)


def _label(kernel: KernelResult) -> str:
    return f"{kernel.name} (compiled)" if kernel.compiled else kernel.name
