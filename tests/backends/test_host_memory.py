"""The host's available memory, read from a made-up /proc and /sys."""

import pytest

from opcheck.backends import host_memory

GIB = 2**30
V1_STAT = f"rss 0\ntotal_cache {5 * GIB}\ntotal_rss {GIB}\ntotal_shmem {GIB}\n"
V2_STAT = f"anon {GIB}\nfile {5 * GIB}\nshmem {GIB}\n"
V1, V2 = "4:memory:/pod/job\n3:cpu,cpuacct:/\n", "0::/pod/job\n"


@pytest.mark.parametrize(
    ("groups", "files", "gib"),
    [
        pytest.param("", {}, 100, id="no cgroup"),
        pytest.param(V2, {"pod/job/memory.max": "max\n"}, 100, id="v2 without a limit"),
        pytest.param(V1, {"memory/memory.limit_in_bytes": 2**63}, 100, id="v1 without a limit"),
        pytest.param("0::/\n", {"memory.max": 8 * GIB, "memory.stat": V2_STAT}, 6, id="v2"),
        pytest.param(
            V2,
            {"pod/job/memory.max": 9 * GIB, "pod/memory.max": 8 * GIB, "pod/memory.stat": V2_STAT},
            6,
            id="v2 with a tighter parent",
        ),
        pytest.param(
            V1,
            {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.stat": V1_STAT},
            6,
            id="v1 mounted as the root",
        ),
    ],
)
def test_a_containers_limit_counts_less_what_it_uses(tmp_path, monkeypatch, groups, files, gib):
    meminfo = f"MemTotal: {2**29} kB\nMemAvailable:   {100 * 2**20} kB\n"
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | {"proc/meminfo": meminfo, "proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    assert host_memory.measure_host_memory() == gib * GIB
