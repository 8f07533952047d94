"""What the ranks of test_megatron.py run, in Megatron's environment."""

import importlib
import io
import multiprocessing
import os
import re
import shutil
import signal
import threading
from functools import wraps

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor, serialization
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import base, fully_parallel
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

import anyshard
from anyshard.engine.commit.transaction import Transaction
from anyshard.integrations.megatron import LoadStrategy, SaveStrategy, strategies
from support.megatron_gpt import Job, pretend_cuda, stream_of

SEED = 1  # of the jobs that save


def on_cpu(function):
    @wraps(function)
    def run(*args, **kwargs):
        pretend_cuda()
        return function(*args, **kwargs)

    return run


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _save(state, folder, strategy=None, **options):
    os.makedirs(folder, exist_ok=True)
    dist.barrier()
    return dist_checkpointing.save(state, str(folder), strategy, **options)


def _load(job, folder, strategy, **options):
    state = job.sharded_state_dict(is_loading=True)
    job.load_state_dict(dist_checkpointing.load(state, str(folder), strategy, **options))


@on_cpu
def save_all(root):
    """TP2 x PP2 with both strategies; then buckets under TP2 x DP2. The states, and the next."""
    job, found = Job(2, 2, seed=SEED, steps=2), {}
    for name, strategy in (("ours", SaveStrategy()), ("theirs", None)):
        _save(job.sharded_state_dict(), root / name, strategy, content_metadata=job.metadata)
    found["saved"] = job.gathered()
    job.step()
    found["next"] = job.gathered()
    resumed = Job(2, 2, seed=2)
    _load(resumed, root / "ours", LoadStrategy())
    resumed.step()
    found["resumed"] = resumed.gathered()

    job = Job(2, 1, seed=SEED, steps=2, sharding="dp_reshardable")
    group = parallel_state.get_data_parallel_group()
    reports = []
    options = {"compress": "lossless", "memory": "4kB", "timeout": 200, "on_save": reports.append}
    small = SaveStrategy(checkpoint_options=options)
    spread = fully_parallel.FullyParallelSaveStrategyWrapper(small, group)
    for name, strategy in (("our-buckets", spread), ("their-buckets", None)):
        _save(job.sharded_state_dict(), root / name, strategy, content_metadata=job.metadata)
    found["buckets"], found["reported"] = job.gathered(), [report.path for report in reports]
    return found


@on_cpu
def save_experts(root):
    """Two ranks have two whole experts each. Returns the state."""
    job = Job(tp=2, ep=2, experts=4, seed=SEED, steps=2)
    _save(job.sharded_state_dict(), root / "experts", SaveStrategy())
    job.metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    for name, strategy in (("our-expert-buckets", SaveStrategy()), ("their-expert-buckets", None)):
        _save(job.sharded_state_dict(), root / name, strategy)
    return job.gathered()


@on_cpu
def load_module(folder, layouts):
    """`anyshard.load` into a `GPTModel` itself, leniently. The errors, and the last weights."""
    errors = []
    for layout in layouts:
        job = Job(seed=2, **layout)
        errors.append(error_of(anyshard.load, folder, {"model": job.model}, strict=False))
    return errors, dict(job.model.named_parameters())


def _as_arrays(tensors):
    """These pickle far faster."""
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


@on_cpu
def load_each(cases):
    """For each case, the state after its load and the error. A refusal must change nothing."""
    found = {}
    for name, (folder, layout, how) in cases.items():
        job = Job(seed=2, **layout)
        group = parallel_state.get_data_parallel_group()
        strategy = {
            "default": None,
            "spread": fully_parallel.FullyParallelLoadStrategyWrapper(
                LoadStrategy(), group, exchange_algo="gather_object"
            ),
        }.get(how, LoadStrategy())
        before = _as_arrays(job.gathered())
        error = error_of(
            _load,
            job,
            folder,
            strategy,
            strict="raise_all" if how == "all" else "assume_ok_unexpected",
        )
        has_stream = repr(job.stream) == repr(stream_of(SEED))
        found[name] = {"before": before, "after": _as_arrays(job.gathered()), "error": error}
        found[name]["has_stream"] = has_stream
    return found


def _table(value, rows=4, dtype=torch.float32, **options):
    """A state in which each rank has `rows` rows of a table."""
    data = torch.full((rows, 3), value, dtype=dtype)
    place = (0, dist.get_rank(), dist.get_world_size())
    return {
        "table": ShardedTensor.from_rank_offsets("table", data, place, **options),
        "iteration": value,
    }


def _read(folder):
    state = dist_checkpointing.load(
        _table(0, 8 // dist.get_world_size()), str(folder), LoadStrategy()
    )
    return state["iteration"], state["table"].unique().tolist()


def _hold_commits(before_publish):
    publish = Transaction.publish

    def held(*args):
        before_publish()
        publish(*args)

    Transaction.publish = held


@on_cpu
def save_in_background(root):
    """What the queue and the folder say while a save is held, and afterwards."""
    gate, queue, strategy, found = threading.Event(), AsyncCallsQueue(), SaveStrategy(), {}
    _hold_commits(lambda: gate.wait(100))
    state = _table(1)
    queue.schedule_async_request(_save(state, root / "a", strategy, async_sharded_save=True))
    state["table"].data.fill_(7)
    found["held"] = queue.maybe_finalize_async_calls(), (root / "a/metadata.json").exists()
    dist.barrier()
    gate.set()
    queue.schedule_async_request(_save(_table(2), root / "b", strategy, async_sharded_save=True))
    found["finalized"] = queue.maybe_finalize_async_calls(blocking=True)
    _save(_table(3), root / "c", ("anyshard", 1), async_sharded_save=True).execute_sync()

    # The persistent worker needs a GPU. Like it, this one gets the function through a pickle.
    request = _save(_table(4), root / "d", strategy, async_sharded_save=True)
    there, here = multiprocessing.Pipe()
    here.send((request.async_fn, request.async_fn_args))
    function, arguments = there.recv()
    function(*arguments)
    found["again"] = error_of(_save, _table(5), root / "d", strategy)
    found["read"] = [_read(root / name) for name in "abcd"]
    strategy.close()
    return found


@on_cpu
def fail_in_background(root):
    failures, queue, strategy = (
        [OSError("no disk")] * dist.get_rank(),
        AsyncCallsQueue(),
        SaveStrategy(),
    )
    _save(_table(1), root, strategy)
    gather = Transaction.gather_files

    def failing(*args):
        if failures:
            raise failures.pop()
        return gather(*args)

    Transaction.gather_files = failing
    queue.schedule_async_request(_save(_table(2), root, strategy, async_sharded_save=True))
    error, kept = error_of(queue.maybe_finalize_async_calls, blocking=True), _read(root)
    _save(_table(3), root, strategy)
    return error, kept, _read(root)


@on_cpu
def die_in_saves(root):
    """Saves once, and is killed while it replaces that checkpoint and while it writes another."""
    _save(_table(1), root / "old", SaveStrategy())
    written = threading.Semaphore(0)
    _hold_commits(lambda: (written.release(), threading.Event().wait(100)))
    for name in ("old", "new"):
        request = _save(_table(2), root / name, SaveStrategy(), async_sharded_save=True)
        assert written.acquire(timeout=100)
    queue = AsyncCallsQueue()
    queue.schedule_async_request(request)
    (waiter,) = multiprocessing.active_children()
    (root / f"waiter-{waiter.pid}").touch()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


@on_cpu
def after_the_kill(root):
    found = {"old": _read(root / "old"), "new": error_of(_read, root / "new")}
    _save(_table(3, rows=8), root / "new", SaveStrategy())
    found["saved again"] = _read(root / "new")
    torch.save({"iteration": 9}, root / "old/common.pt")  # as far as Megatron gets by itself
    found["mixed"] = error_of(_read, root / "old")
    copy = re.search(r"Copy (\S+) over it", found["mixed"])[1]
    shutil.copy(root / "old" / copy, root / "old/common.pt")
    found["cured"] = _read(root / "old")
    return found


@on_cpu
def run_page(code, folder):
    os.chdir(folder)
    job = Job(tp=2, seed=SEED)
    exec(code, {"model": job.model, "optimizer": job.optimizer, "iteration": 100})


def import_without(name):
    delattr(base, name)
    return error_of(importlib.reload, strategies)


@on_cpu
def change_strategies(root):
    """Saves over a finished and a killed `torch_dist` save, and then the other way round."""
    found = {}
    for name in ("finished", "killed", "refused"):
        _save(_table(1), root / name)
    if dist.get_rank() == 0:
        for name in ("metadata.json", ".metadata"):
            (root / "killed" / name).unlink()
    for name in ("finished", "killed"):
        _save(_table(2), root / name, SaveStrategy())
        found[name] = _read(root / name)
    bad = _table(2) | {"bad": ShardedObject("bad", range, (2,), (dist.get_rank(),))}
    assert error_of(_save, bad, root / "refused", SaveStrategy())
    found["refused"] = error_of(dist_checkpointing.load, _table(0), str(root / "refused"))
    _save(_table(1), root / "back", SaveStrategy())
    _save(_table(2), root / "back")
    found["back"] = error_of(_read, root / "back")
    found["cured"] = dist_checkpointing.load(_table(0), str(root / "back"))["table"].tolist()
    assert error_of(_save, bad, root / "back", SaveStrategy())
    found["both"] = error_of(dist_checkpointing.load, _table(0), str(root / "back"))
    return found


@on_cpu
def as_training_scripts_do(folder):
    """The calls of Megatron-LM and Megatron-Bridge, with Transformer Engine's kinds of objects."""

    def state(value, extras):
        place = (2,), (dist.get_rank(),)
        return _table(value) | {k: ShardedObject(k, data, *place) for k, data in extras.items()}

    extras = {"none": None, "codes": torch.arange(3, dtype=torch.uint8), "file": io.BytesIO(b"ab")}
    strategy = serialization.get_default_save_sharded_strategy("anyshard")
    _save(state(1, extras), folder, strategy, content_metadata={"a": 1})
    folder, live = str(folder), dict.fromkeys(extras, torch.empty(0, dtype=torch.uint8))
    strategy = serialization.get_default_load_sharded_strategy(folder)
    loaded = dist_checkpointing.load(state(0, live), folder, strategy, strict="raise_all")
    tensors = dist_checkpointing.load_tensors_metadata(folder)
    return {
        "is_checkpoint": dist_checkpointing.check_is_distributed_checkpoint(folder),
        "iteration": dist_checkpointing.load_common_state_dict(folder)["iteration"],
        "content": dist_checkpointing.load_content_metadata(folder),
        "shapes": {key: tensor.global_shape for key, tensor in tensors.items()},
        "extras": (loaded["none"], loaded["codes"].tolist(), loaded["file"].getvalue()),
    }


@on_cpu
def edges(root):
    rank, found = dist.get_rank(), {}

    def load(state, name, strategy=None, **options):
        return dist_checkpointing.load(state, str(root / name), strategy, **options)

    def copy(value):
        return {
            "copy": ShardedTensor.from_rank_offsets("copy", torch.tensor(value), replica_id=rank)
        }

    _save(copy(10.0 + rank), root / "replicas", SaveStrategy())
    found["replicas"] = load(copy(0.0), "replicas")["copy"].item()

    _save(_table(1), root / "table", SaveStrategy())
    found["plain"] = dist_checkpointing.load_plain_tensors(str(root / "table"))["table"].tolist()
    found["shape"] = error_of(load, _table(0, rows=5), "table")
    found["lossy"] = error_of(load, _table(0, dtype=torch.bfloat16), "table")
    cast = load(_table(0, dtype=torch.bfloat16), "table", LoadStrategy(cast=True))
    found["cast"] = cast["table"].unique().tolist()
    padded = load(_table(7, rows=9, allow_shape_mismatch=True), "table")
    found["padded"] = padded["table"][:, 0].tolist()
    found["lacking"] = error_of(load, _table(0) | copy(0.0), "table")
    found["lenient"] = load(_table(0) | copy(0.0), "table", strict="return_all")[1:]

    twice = {"first": _table(0)["table"], "second": _table(0)["table"]}  # as of a tied weight
    twice["second"].replica_id, twice["second"].data = 1, torch.zeros(3, 4).T
    found["twice"] = [load(twice, "table")[name].unique().tolist() for name in twice]

    flat = _table(1)
    flat["table"].flattened_range = slice(0, 12) if rank else None
    found["flat"] = error_of(SaveStrategy().save, {"table": flat["table"]}, root / "flat")

    del base.default_strategies["load_sharded"]["anyshard", 1]  # as without our import
    found["unregistered"] = error_of(load, _table(0), "table")
    return found
