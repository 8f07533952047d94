"""The contenders. `begin` is what blocks training, `end` waits until the save is durable."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import local_tensors, sync_tree
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import anyshard
from anyshard.integrations import dcp as drop_in
from anyshard.storage.pages import allocate


class Contender:
    """One way to save a state, under the clock."""

    def __init__(self, state, folder):
        self.state, self.folder, self.count = state, Path(folder), 0
        self.cuda = next(state["model"].parameters()).is_cuda

    @property
    def path(self):
        return self.folder / f"checkpoint-{self.count}"

    def begin(self):
        self.count += 1
        self.save()

    def hold(self):
        """The wait before the next optimizer step, if the copy is made in the background."""

    def end(self):
        pass

    def close(self):
        pass


class Copy(Contender):
    """The floor of blocking: this rank's tensors into buffers that are already touched."""

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.tensors = local_tensors(state)
        self.buffers = [torch.ones(t.shape, pin_memory=self.cuda) for t in self.tensors]

    def save(self):
        for buffer, tensor in zip(self.buffers, self.tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        if self.cuda:
            torch.cuda.synchronize()


class RawWrite(Contender):
    """The floor of writing: as many bytes from one buffer, O_DIRECT, on two threads, synced."""

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.half = sum(t.nbytes for t in local_tensors(state)) // 2 // 4096 * 4096
        self.memory = allocate(2 * self.half)
        self.memory.view("uint32")[:] = torch.arange(self.half // 2, dtype=torch.int32).numpy()

    def write(self, part):
        direct = 0 if self.folder.is_relative_to("/dev/shm") else os.O_DIRECT
        fd = os.open(self.path / f"{dist.get_rank()}-{part}", os.O_WRONLY | os.O_CREAT | direct)
        data = self.memory[part * self.half :][: self.half]
        while len(data):
            data = data[os.write(fd, data[: 16 << 20]) :]
        os.fsync(fd)
        os.close(fd)

    def save(self):
        self.path.mkdir(parents=True, exist_ok=True)
        threads = [threading.Thread(target=self.write, args=(part,)) for part in (0, 1)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


class RawRead:
    """The floor of loading: a rank's share of the files into touched memory, unchecked.

    Cold, it uses O_DIRECT on four threads.
    """

    def __init__(self, warm):
        self.direct, self.threads, self.memory = (0, 1, None) if warm else (os.O_DIRECT, 4, None)

    def __call__(self, path, state):
        step = 2 << 20
        spans = [
            (file, at)
            for file in sorted(path.rglob("*.safetensors"))
            for at in range(0, file.stat().st_size, step)
        ][dist.get_rank() :: dist.get_world_size()]
        if self.memory is None:  # in the round that is not counted
            self.memory = allocate(len(spans) * step).reshape(-1, step)

        def read(span, into):
            with open(os.open(span[0], os.O_RDONLY | self.direct), "rb", buffering=0) as file:
                os.preadv(file.fileno(), [into], span[1])

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(read, spans, self.memory))


class Anyshard(Contender):
    """A `Checkpointer` with its defaults."""

    overlap = False

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.checkpoints = anyshard.Checkpointer(folder, overlap=self.overlap)
        self.end, self.close = self.checkpoints.wait, self.checkpoints.close

    def save(self):
        self.checkpoints.save(self.count, self.state)

    @staticmethod
    def load(path, state):
        anyshard.load(path, state)


class AnyshardOverlap(Anyshard):
    """The same, with the snapshot taken in the background."""

    overlap = True

    def hold(self):
        self.state["optimizer"].step()  # without gradients, this is the wait and nothing else


def dcp_state(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer}


class Dcp(Contender):
    """`async_save` with its defaults, which sync the files."""

    async_save = staticmethod(dcp.async_save)
    prepared = None  # the state's dicts, if `get_state_dict` is not to be timed

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.group = dist.new_group(backend="gloo")

    def options(self):
        return {"checkpoint_id": self.path}

    def save(self):
        dicts = self.prepared or dcp_state(self.state)
        self.pending = self.async_save(dicts, process_group=self.group, **self.options())

    def end(self):
        getattr(self.pending, "upload_completion", self.pending).result()

    @staticmethod
    def load(path, state, reader=None):
        loaded = dcp_state(state)
        dcp.load(loaded, checkpoint_id=path, storage_reader=reader)
        model, optimizer = state["model"], state["optimizer"]
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )


class DropIn(Dcp):
    """The same calls, with the import changed."""

    async_save = staticmethod(drop_in.async_save)


class DcpTuned(Dcp):
    """The process writer, a reused shared-memory stager and cached plans."""

    background = False

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.stager = DefaultStager(StagingOptions(self.cuda, True, self.background, self.cuda))
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.close = self.stager.close

    def options(self):
        return {
            "storage_writer": dcp.FileSystemWriter(self.path, thread_count=2),
            "async_checkpointer_type": AsyncCheckpointerType.PROCESS,
            "async_stager": self.stager,
            "planner": self.planner,
        }


class DcpOverlap(DcpTuned):
    """The same, with staging in the background."""

    background = True

    def hold(self):
        self.pending.staging_completion.result()


class DcpConsolidated(Dcp):
    """What gives DCP's user whole-tensor weights too."""

    def save(self):
        state = dcp_state(self.state)
        self.weights = dcp.async_save(
            state.pop("model"),
            storage_writer=dcp.HuggingFaceStorageWriter(
                str(self.path / "model"),
                save_distributed=True,
                enable_consolidation=True,
                thread_count_consolidation=2,
            ),
            process_group=self.group,
        )
        self.second = getattr(self, "second", None) or dist.new_group(backend="gloo")
        self.pending = dcp.async_save(
            state, checkpoint_id=self.path / "rest", process_group=self.second
        )

    def end(self):
        self.weights.result()
        self.pending.result()
        sync_tree(self.path)


class TorchCheckpointing(Contender):
    """Pinning and direct I/O are on only with CUDA; on a CPU it does not run with them."""

    background = False

    def __init__(self, state, folder):
        import torch_checkpointing as tc
        from torch_checkpointing.checkpoint_process import CheckpointProcessConfig
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(state, folder)
        staging = tc.CheckpointStagerConfig(use_async_staging=self.background)
        writer = tc.CheckpointWriterConfig(file_write_max_threads=2)
        process = CheckpointProcessConfig(subprocess_init_timeout_secs=300)
        self.manager = tc.CheckpointManager.Config(
            save=tc.AsyncCheckpointSaverConfig(
                staging_config=staging, writer_config=writer, process_config=process
            ),
            storage_config=LocalFileSystemStorageConfig(use_direct_io=self.cuda),
            default=tc.ItemSpec(resharder=None),
        ).build()
        self.close = self.manager.close

    def save(self):
        self.pending = self.manager.save(str(self.path), own_state(self.state))

    def end(self):
        self.pending.result()
        sync_tree(self.path)


class TorchCheckpointingOverlap(TorchCheckpointing):
    """The same, with staging in the background."""

    background = True

    def hold(self):
        with self.manager.lock():
            pass


def own_state(state):
    return {key: value.state_dict() for key, value in state.items()}


class TorchSave(Contender):
    """Each rank pickles its own shards, so it cannot reshard."""

    def save(self):
        self.path.mkdir(parents=True, exist_ok=True)
        torch.save(own_state(self.state), self.path / f"{dist.get_rank()}.pt")

    def end(self):
        sync_tree(self.path)
