"""How many cores this process may use."""

import math
import os
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores in the affinity mask, capped by any CPU quota."""
    has_mask = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    return max(1, min([cores, *_quotas(cgroups)]))


def _quotas(cgroups: Path) -> list[int]:
    # A quota can be set on the process's own group or on any above it.
    own = [line[4:] for line in _words(Path("/proc/self/cgroup")) if line.startswith("0::/")]
    group = Path(own[0] if own else "")
    limits = [_words(cgroups / folder / "cpu.max") for folder in (group, *group.parents)]
    version_1 = (cgroups / "cpu" / f"cpu.cfs_{part}_us" for part in ("quota", "period"))
    limits.append([word for file in version_1 for word in _words(file)])
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and all(word.isdigit() and int(word) for word in limit)
    ]


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
