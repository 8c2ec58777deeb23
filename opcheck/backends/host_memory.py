"""Measures the memory that this process can still take on the host, inside a container too."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
# By a hierarchy's controllers, which cgroup v2 leaves empty: the file of its limit, and the entries
# of memory.stat that count against that. The page cache is left out, since it gives way.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def measure_host_memory() -> int | None:
    """Return the bytes that are available, or None if that is unknown.

    Linux kills a process that takes too much, so an allocation that succeeds proves nothing.
    """
    if found := re.search(r"MemAvailable: *(\d+) kB", _read(_ROOT / "proc/meminfo")):
        return min([int(found[1]) * 1024, *_measure_cgroups()])
    if hasattr(os, "sysconf"):  # as on macOS, which swaps to make room
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def _measure_cgroups() -> Iterator[int]:
    """Yield what is left under the limit of this process's cgroup, and of each one above it."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, counted = _CGROUP_FILES[controllers]
        # A container may see its own cgroup as the root, where the longer paths do not exist.
        group = PurePosixPath(own.lstrip("/"))
        for path in (group, *group.parents):
            folder = _ROOT / "sys/fs/cgroup" / controllers / path
            if (limit := _read(folder / limit_file).strip()).isdecimal():  # else it is "max"
                usage = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                yield int(limit) - sum(int(usage.get(name, 0)) for name in counted)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
