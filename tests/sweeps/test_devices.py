import math
from types import SimpleNamespace

import pytest
import torch

from k3lab.sweeps.devices import MOST_PER_GPU, Device, Pool
from k3lab.sweeps.launching import ran_out_of_memory

GB = 1e9


def cards(count, cores=64, per_device=None):
    return Pool([Device(str(index), 80 * GB) for index in range(count)], cores, per_device)


def fill(pool, memory_bytes, count=1):
    """Where trials of one size go, until one has to wait."""
    places = []
    while devices := pool.take(f"{memory_bytes}/{count}/{len(places)}", memory_bytes, count):
        places.append("".join(device.name or "host" for device in devices))
    return places


def test_small_trials_spread_over_the_cards_and_then_share_them():
    assert fill(cards(2), 1 * GB) == ["0", "1"] * MOST_PER_GPU
    assert fill(cards(2), 20 * GB) == ["0", "1"] * 2
    assert fill(cards(2), 100 * GB) == ["0", "1"]
    assert fill(cards(2, cores=3), 1 * GB) == ["0", "1", "0"]


def test_the_user_s_count_replaces_the_estimate():
    assert fill(cards(2, per_device=1), 1 * GB) == ["0", "1"]
    assert fill(cards(1, cores=2, per_device=3), 100 * GB) == ["0"] * 3
    assert fill(cards(1, per_device=3), math.inf) == ["0"]


def test_a_trial_of_several_ranks_waits_for_whole_cards_and_keeps_them():
    pool = cards(2)
    pool.take("small", 1 * GB)
    assert fill(pool, 1 * GB, count=2) == []
    pool.release("small")
    assert fill(pool, 1 * GB, count=2) == ["01"]
    assert fill(pool, 1 * GB) == []


def test_without_a_gpu_there_is_a_trial_for_each_core():
    assert fill(Pool([Device(None, 64 * GB)], cores=4), 0.1 * GB) == ["host"] * 4


def test_cards_keep_the_names_that_the_user_gave_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-abc")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=80 * GB))
    assert [device.name for device in Pool.visible(True, None).devices] == ["5", "GPU-abc"]
    assert not Pool.visible(False, None).has_gpus


def test_running_out_of_memory_is_recognised_whichever_library_says_so():
    with pytest.raises(RuntimeError) as on_the_host:
        torch.empty(1 << 60)
    assert ran_out_of_memory(str(on_the_host.value))
    assert ran_out_of_memory("Stopped: CUDA out of memory. Tried to allocate 512.00 MiB")
    assert ran_out_of_memory("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert not ran_out_of_memory("CUDA error: an illegal memory access was encountered")
