"""The conformance suite: checks any backend's kernels on the samples that the ops declare."""

from kernelry.testing.cases import samples
from kernelry.testing.report import Failure, KernelResult, Report
from kernelry.testing.runner import check_backend

__all__ = ["Failure", "KernelResult", "Report", "check_backend", "samples"]
