import itertools
import os
import time

import numpy as np
import pytest

from quantkit import InputError
from quantkit.execution import Threads, available_cores, available_memory, machine, resolve_threads
from quantkit.execution.blas import matmul


@pytest.mark.parametrize(
    ("allowed", "files", "cores"),
    [
        (1, {}, 1),
        (64, {"cpu.max": "max 100000"}, 64),
        (64, {"cpu.max": "100000 100000"}, 1),
        (64, {"cpu.max": "250000 100000"}, 3),
        (64, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (64, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_follow_the_affinity_mask_and_the_quota(tmp_path, monkeypatch, allowed, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)), raising=False)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cores() == resolve_threads(None) == cores


def test_memory_follows_the_control_group(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.max").write_text("12345678\n")
    assert available_memory() <= 12345678


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="threads"):
        resolve_threads(threads)


def test_threads_keep_the_order_and_read_only_a_little_ahead():
    units = itertools.count()
    results = Threads(3).map(lambda unit: time.sleep(0.003 * (unit % 3 == 0)) or unit, units)
    assert list(itertools.islice(results, 20)) == list(range(20))
    assert next(units) < 30


def test_a_product_has_the_same_bits_on_any_number_of_threads():
    random = np.random.default_rng(0)
    a, b = random.random((150, 400), np.float32), random.random((400, 1300), np.float32)
    np.testing.assert_array_equal(matmul(a, b, 1), matmul(a, b, 3))
    np.testing.assert_allclose(matmul(a, b, 3), a.astype(float) @ b, rtol=1e-5)
