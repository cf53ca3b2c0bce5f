"""Chooses the devices that a run trains on."""

import json
import os
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_kcm.experiments.errors import RunError

STRATEGIES = ("auto", "single", "mirrored", "multi-worker")


@dataclass(frozen=True)
class Devices:
    strategy: tf.distribute.Strategy
    is_chief: bool = True
    workers: int = 1

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    def agree(self, value: int) -> bool:
        """Whether every worker holds the same small number. All must call it."""
        if self.workers == 1:
            return True
        local = self.strategy.run(lambda: tf.constant([value], tf.int32))
        return len(set(self.strategy.gather(local, 0).numpy())) == 1


def current() -> Devices:
    """The strategy whose scope the caller is in, or the default one."""
    return Devices(tf.distribute.get_strategy())


def choose(name: str = "auto", cpu_replicas: int | None = None) -> Devices:
    """Must run before TensorFlow first uses a device.

    `auto` is multi-worker if TF_CONFIG names several tasks, and mirrored with several GPUs.
    """
    cluster, task = _tf_config()
    workers = sum(len(cluster.get(job, ())) for job in ("chief", "worker"))
    gpus = len(tf.config.list_physical_devices("GPU"))
    if name == "auto":
        several = gpus > 1 or (cpu_replicas or 1) > 1
        name = "multi-worker" if workers > 1 else "mirrored" if several else "single"
    if cpu_replicas is not None and (name != "mirrored" or cpu_replicas < 1):
        raise RunError(f"--cpu-replicas {cpu_replicas} needs --strategy mirrored, and 1 or more.")

    if name == "single":
        return current()
    if name == "mirrored":
        return Devices(tf.distribute.MirroredStrategy(_local_devices(gpus, cpu_replicas)))
    if workers < 2 or task.get("type") not in cluster:
        raise RunError(
            "--strategy multi-worker needs TF_CONFIG with two or more workers and this task, as in "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        )
    chief_job = "chief" if "chief" in cluster else "worker"
    is_chief = task["type"] == chief_job and int(task.get("index", 0)) == 0
    return Devices(tf.distribute.MultiWorkerMirroredStrategy(), is_chief, workers)


def _local_devices(gpus: int, cpu_replicas: int | None) -> list[str] | None:
    if gpus and cpu_replicas is None:
        return None
    cpu = tf.config.list_physical_devices("CPU")[0]
    if cpu_replicas is not None:
        logical = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(cpu, logical)
    return [device.name for device in tf.config.list_logical_devices("CPU")]


def _tf_config() -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        return dict(config.get("cluster", {})), dict(config.get("task", {}))
    except (AttributeError, TypeError, ValueError) as error:
        raise RunError(f"TF_CONFIG is not a JSON object ({error}). Correct or unset it.") from None
