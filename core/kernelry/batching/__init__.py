"""Running a function of one example on a whole batch."""

from kernelry.batching import loops as _loops  # noqa: F401 - gives the batcher their rules
from kernelry.batching.jacobians import jacobian
from kernelry.batching.transform import vmap

__all__ = ["jacobian", "vmap"]
