"""What differs on many nodes, with stand-ins for their devices and for Slurm."""

import dataclasses
import os
from unittest import mock

import jax
import pytest

from srwm_smt import InputError
from srwm_smt.training import hosts, mesh
from tests.training.regression import FIRST


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0

    @property
    def process_index(self):
        return self.slice_index


def test_a_mesh_keeps_each_gpu_node_together(monkeypatch):
    devices = [Device(i, node) for i, node in enumerate([1, 0, 1, 0, 2])]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    assert [x.id for x in mesh.data_mesh().devices] == [1, 3, 0, 2, 4]
    assert mesh.data_mesh().axis_types == (jax.sharding.AxisType.Auto,)


def test_a_mesh_orders_each_tpu_slice_by_its_links(monkeypatch):
    # Each slice numbers its coordinates from 0.
    devices = [Device(i, i // 8, "tpu", "TPU v5 lite", (i % 2, i % 8 // 2, 0)) for i in range(16)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    ring = [x.id for x in jax.make_mesh((8,), ("x",), devices=devices[:8]).devices]
    assert ring != sorted(ring)
    assert [x.id for x in mesh.data_mesh().devices] == ring + [8 + i for i in ring]


@pytest.mark.parametrize(
    ("tasks", "task", "variables", "taken"),
    [
        ("1(x2)", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "all"),
        ("1(x2)", 0, {}, "all"),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, "3"),
        ("4(x2)", 3, {}, "3"),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "2,3"),
        ("4,2", 1, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "1"),
        # With --gpus-per-task or --gpu-bind, and then with --gpu-bind=none.
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "3"}, "all"),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "6,7"}, "all"),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, "all"),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "1"}, "1"),
        ("1(x2)", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "JAX_LOCAL_DEVICE_IDS": "1,2"}, "1,2"),
    ],
)
def test_slurm_tasks_share_all_gpus_of_a_node(monkeypatch, tasks, task, variables, taken):
    """JAX's own detection runs, with no service and no client behind it."""
    from jax._src import clusters, distributed, xla_bridge

    slurm = {"JOB_ID": "1", "STEP_NODELIST": "127.0.0.1", "NTASKS": "8", "PROCID": "1"}
    slurm |= {"STEP_TASKS_PER_NODE": tasks, "LOCALID": str(task)}
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(clusters.ClusterEnv, "_cluster_types", [clusters.SlurmCluster])
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(hosts, "gather", lambda _: None)
    environment = {f"SLURM_{name}": value for name, value in slurm.items()} | variables
    with mock.patch.dict(os.environ, environment, clear=True):
        hosts.join(None, None, None, 100)
    assert settings["jax_cuda_visible_devices"] == taken
    assert settings["jax_enable_preemption_service"] is False


@pytest.mark.parametrize(
    ("batch_size", "devices", "accumulate", "advice"),
    [
        (16, 64, 1, "64, or lower the device count to 16"),
        (32, 24, 1, "24 or 48, or lower the device count to 16"),
        (32, 32, 2, "64, or lower the device count to 16"),
        (8, 2, 3, "6 or 12"),
    ],
)
def test_a_batch_that_does_not_divide_says_what_would(
    monkeypatch, batch_size, devices, accumulate, advice
):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    with pytest.raises(InputError, match=rf"Set it to {advice}\.$"):
        dataclasses.replace(FIRST, batch_size=batch_size, accumulate=accumulate)
