"""The two ways in which a job that will be killed saves and resumes."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import anyshard
from anyshard.integrations import dcp
from torture import job


class ByCheckpointer:
    """A run that prunes, and that now and then saves a step again or an earlier one."""

    FOLDER = "checkpoint-{}"
    STRIDES = (1, 1, 1, 0, 0, -1)
    audit = staticmethod(job.audit)

    def __init__(self, root, timeout, rng):
        self._state, keep = job.state_of(0), rng.choice([1, 2])
        self._run = anyshard.Checkpointer(root, timeout=timeout, keep=keep, assets=job.ASSETS)

    def resume(self):
        """The step, the version, and whether all of the state is of that version."""
        step = self._run.restore(self._state).step
        return step, self._state["version"], job.is_exact(self._state)

    def save(self, step, version):
        self._run.save(step, job.become(self._state, version)).result()

    @staticmethod
    def litter_after_save(root, version):
        with anyshard.Checkpointer(root, keep=1, assets=job.ASSETS) as checkpoints:
            checkpoints.save(10**6, job.state_of(version))
        return job.litter(root)


class ByDropIn:
    """As DCP's users do it: folders of their own naming, and the last of them that loads."""

    FOLDER = "step-{}"
    STRIDES = (1, 0)

    def __init__(self, root, timeout=None, rng=None):
        self._root, self._rng = root, rng
        self._mesh = None
        if dist.is_initialized():
            self._mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))

    def _state(self, version):
        tensors = {name: torch.from_numpy(array) for name, array in job.arrays(version).items()}
        if self._mesh is not None:
            for name in ("model/weight", "moments"):
                whole = tensors[name]
                tensors[name] = distribute_tensor(whole, self._mesh, [Shard(0)], src_data_rank=None)
        model = {name: tensors.pop(f"model/{name}") for name in ("weight", "bias")}
        return {"model": model, **tensors, "version": version}

    def _steps(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self._root.glob("step-*"))

    def _path(self, step):
        return self._root / self.FOLDER.format(step)

    def resume(self):
        for step in reversed(self._steps()):
            state = self._state(0)
            try:
                dcp.load(state, checkpoint_id=self._path(step))
            except anyshard.CheckpointError as error:
                if "within the timeout" in str(error):
                    raise
                continue
            return step, state["version"], _bits(state) == _bits(self._state(state["version"]))
        return 0, 0, True

    def save(self, step, version):
        arguments = {"checkpoint_id": self._path(step), "assets": job.ASSETS}
        if self._rng is not None and self._rng.random() < 0.7:
            dcp.async_save(self._state(version), **arguments).result()
        else:
            dcp.save(self._state(version), **arguments)

    @classmethod
    def audit(cls, root, low, high):
        step, version, is_exact = cls(root).resume()
        if version < low:
            return [("lost", f"version {low} was durable, {version} loads from step {step}")]
        if version > high or not is_exact:
            return [("mixed", f"step {step} is not version {version}")]
        if version and not job.index_is_whole(root / cls.FOLDER.format(step), version, high):
            return [("mixed", f"the model files of step {step} are not version {version}")]
        return []

    @classmethod
    def litter_after_save(cls, root, version):
        """What a kill has left in a folder stays until the next save to that folder."""
        caller = cls(root)
        for step in caller._steps():
            caller.save(step, version)
        return job.litter(root)


def _bits(state):
    tensors = [*state["model"].values(), state["moments"], state["shared"]]
    return [(t.to_local() if isinstance(t, DTensor) else t).numpy().tobytes() for t in tensors]
