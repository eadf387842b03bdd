"""What a device can do, and the tuning that follows from that and the flags."""

from dataclasses import dataclass

import kernelry as kr

kr.flags.define("gpu_device", "", "Part of the name of the OpenCL device; empty for the best.")
kr.flags.define("gpu_cpu_forward", True, "Run small calls on the CPU if their data is there.")
kr.flags.define(
    "gpu_cpu_forward_threshold", 128, "A small call's arrays have fewer elements.", minimum=0
)
kr.flags.define("gpu_pack", True, "Keep float32 tensors in vectors, and use packed kernels.")
kr.flags.define("gpu_pack_batchnorm", True, "Use the packed batch norm kernel.")
kr.flags.define("gpu_float64", True, "Compute float64 on the device if it can.")
kr.flags.define(
    "gpu_tuning",
    "auto",
    "Local-memory tiles and many work-items, or register tiles and few.",
    choices=("auto", "local", "registers"),
)

# Kernels index with 32-bit ints. The margin is for tiles that overhang an array's end.
MAX_ELEMENTS = 2**31 - 2**20


@dataclass(frozen=True)
class Limits:
    """Read from the device. Sizes of memory are in bytes."""

    name: str
    is_cpu: bool
    compute_units: int
    work_group: int
    local_memory: int
    largest_buffer: int
    memory: int
    float_lanes: int
    has_float64: bool
    has_int64: bool
    # If not, float32 numbers below 2 ** -126 count as 0 in arithmetic.
    has_denormals: bool
    # With the name, what tells whose timings hold.
    driver: str


@dataclass(frozen=True)
class Tuning:
    """How kernels are shaped for one call or one plan."""

    limits: Limits
    # Few work-items that each do a lot, as suits a CPU, instead of many that each do little.
    coarse: bool
    # Floats in a vector.
    lanes: int
    pack: bool

    @staticmethod
    def current(limits: Limits) -> "Tuning":
        chosen = kr.flags.gpu_tuning
        # A CPU's driver that asks for scalars puts work-items in its vectors' lanes, as a GPU does.
        is_wide_cpu = limits.is_cpu and limits.float_lanes > 1
        coarse = is_wide_cpu if chosen == "auto" else chosen == "registers"
        # GPUs that compute on scalars still load and store fastest in 16 bytes.
        lanes = next((n for n in (16, 8) if limits.float_lanes >= n), 4)
        return Tuning(limits, coarse, lanes, kr.flags.gpu_pack)
