"""What a process may use of the machine."""

import errno

import torch

from gmbm_utils.engine.core import files
from gmbm_utils.engine.core.workspace import cores
from gmbm_utils.engine.networks import devices


def test_a_disk_without_locks_still_works(tmp_path, monkeypatch, recwarn):
    def absent(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", absent)
    with files.lock(tmp_path / "x") as held:
        assert held.is_locked


def test_cores_follow_a_quota_and_are_shared_under_torchrun(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert cores() == 3


def test_memory_that_pytorch_keeps_counts_as_free(monkeypatch):
    for name, value in {
        "mem_get_info": (10, 100),
        "memory_reserved": 70,
        "memory_allocated": 20,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert devices.free_memory(torch.device("cuda")) == 60
