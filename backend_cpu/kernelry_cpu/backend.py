"""The `cpu` backend."""

from kernelry_cpu.impl import HostBackend


class CpuBackend(HostBackend):
    forward_to = "reference"
    small_call_limit = 4096
