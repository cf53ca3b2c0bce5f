"""Chooses the devices that a run trains on."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from keras_kcm._core.errors import UsageError
from keras_kcm._core.files import Json
from keras_kcm._runs.options import Options

STRATEGIES = ("auto", "single", "mirrored", "multi-worker")
_UNREACHABLE = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError)


@dataclass(frozen=True)
class Devices:
    """A strategy, and this process's part in it.

    Attributes:
        options: The arguments of `choose` that were given.
    """

    strategy: tf.distribute.Strategy
    is_chief: bool = True
    workers: int = 1
    options: Options = field(default_factory=dict)

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def names(self) -> list[str]:
        """This process's devices, as in "GPU:0"."""
        if self.replicas == 1 and not isinstance(self.strategy, tf.distribute.OneDeviceStrategy):
            with self.strategy.scope():
                found = [tf.Variable(0.0).device]
        else:
            found = list(self.strategy.extended.worker_devices)
        specs = map(tf.DeviceSpec.from_string, found)
        return [f"{spec.device_type}:{spec.device_index}" for spec in specs]

    def describe(self) -> str:
        names = self.names
        line = f"Devices: {', '.join(names)}"
        if self.workers > 1:
            line += f", on this one of {self.workers} workers"
        if any(not name.startswith("CPU") for name in names):
            return f"{line}."
        reason = "" if tf.config.get_visible_devices("GPU") else ": TensorFlow found no GPU"
        return f"{line}. Training is on the CPU{reason}."

    def agree(self, value: int) -> bool:
        """Whether every worker holds the same small number. All must call it."""
        if self.workers == 1:
            return True
        local = self.strategy.run(lambda: tf.constant([value], tf.int32))
        return len(set(self.strategy.gather(local, 0).numpy())) == 1

    @contextlib.contextmanager
    def watching_workers(self) -> Iterator[None]:
        """Explains the loss of another worker. Every other error passes as it is."""
        try:
            yield
        except _UNREACHABLE as error:
            if self.workers == 1:
                raise
            raise UsageError(
                f"Lost contact with another worker ({type(error).__name__}); its own output may "
                "say why. The last checkpoint is kept: start all workers again with the same "
                "command."
            ) from error


def current() -> Devices:
    """The strategy whose scope the caller is in, or the default one."""
    return Devices(tf.distribute.get_strategy())


def choose(strategy: str | None = None, cpu_replicas: int | None = None) -> Devices:
    """Must run before TensorFlow first uses a device.

    The default is multi-worker if TF_CONFIG names several tasks, and mirrored with several GPUs.
    """
    options = {"strategy": strategy, "cpu_replicas": cpu_replicas}
    config = _tf_config()
    cluster, task = config["cluster"], config["task"]
    workers = sum(len(cluster.get(job, ())) for job in ("chief", "worker"))
    gpus = len(tf.config.get_visible_devices("GPU"))
    if strategy in (None, "auto"):
        several = gpus > 1 or (cpu_replicas or 1) > 1
        strategy = "multi-worker" if workers > 1 else "mirrored" if several else "single"
        if task.get("type", "worker") not in ("chief", "worker"):
            raise _not_a_worker(task)
    if cpu_replicas is not None and (strategy != "mirrored" or cpu_replicas < 1):
        raise UsageError(f"`cpu_replicas={cpu_replicas}` needs `strategy=mirrored`, and 1 or more.")

    if strategy == "single":
        return Devices(tf.distribute.get_strategy(), options=options)
    if strategy == "mirrored":
        mirrored = tf.distribute.MirroredStrategy(_local_devices(gpus, cpu_replicas))
        return Devices(mirrored, options=options)
    if workers < 2 or not 0 <= task["index"] < len(cluster.get(task.get("type"), ())):
        raise UsageError(
            "`strategy=multi-worker` needs TF_CONFIG with two or more workers and this task, as in "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        )
    if task["type"] not in ("chief", "worker"):
        raise _not_a_worker(task)
    if len(cluster.get("chief", ())) > 1:
        raise UsageError("TF_CONFIG names several chief or master tasks. Make all but one workers.")
    is_chief = task["type"] == ("chief" if cluster.get("chief") else "worker") and not task["index"]
    os.environ["TF_CONFIG"] = json.dumps(config)  # TensorFlow knows no master.
    return Devices(tf.distribute.MultiWorkerMirroredStrategy(), is_chief, workers, options)


def _not_a_worker(task: Json) -> UsageError:
    return UsageError(
        f"TF_CONFIG makes this task a {task['type']!r}, but only a chief, a master and workers "
        "train. Do not start the command on it."
    )


def _local_devices(gpus: int, cpu_replicas: int | None) -> list[str] | None:
    if gpus and cpu_replicas is None:
        return None
    cpu = tf.config.list_physical_devices("CPU")[0]
    if cpu_replicas is not None:
        logical = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(cpu, logical)
    return [device.name for device in tf.config.list_logical_devices("CPU")]


def _tf_config() -> Json:
    """With a `master` job, as some schedulers write it, renamed to `chief`."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, task = dict(config.get("cluster", {})), dict(config.get("task", {}))
        task["index"] = int(task.get("index", 0))
        if "master" in cluster:
            cluster["chief"] = [*cluster.get("chief", ()), *cluster.pop("master")]
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            f"TF_CONFIG is not JSON with a cluster and a task ({error}). Correct or unset it."
        ) from None
    if task.get("type") == "master":
        task["type"] = "chief"
    return config | {"cluster": cluster, "task": task}
