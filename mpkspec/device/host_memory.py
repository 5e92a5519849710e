"""How much more memory this process could use."""

import os
import re
from contextlib import suppress
from pathlib import Path


def free_host_bytes() -> int | None:
    """None where the system does not say."""
    bounds = []
    with suppress(OSError, ValueError, AttributeError):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text()):
            bounds.append(int(found[1]) * 1024)
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            bounds.append(int(Path("/sys/fs/cgroup", container_limit).read_text()))
    return min(bounds, default=None)
