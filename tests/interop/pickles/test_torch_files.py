"""Files from torch.save, and pickles that must not run."""

import datetime
import os
import pickle
import random
import tracemalloc
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.utils.serialization

import anyshard
from anyshard.interop import tensors
from anyshard.interop.pickles.unpickle import unpickle
from support.models import Net, build, train
from support.oracle import assert_same, gathered
from support.ranks import run

FORMS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def write(path, value, zipped=True, **options):
    torch.save(value, path / "file.pt", _use_new_zipfile_serialization=zipped, **options)
    return path / "file.pt"


def random_view(base, chance):
    view = base.permute(chance.sample(range(3), 3))
    starts = [chance.randrange(n) for n in view.shape]
    view = view[tuple(slice(at, None, chance.randint(1, 3)) for at in starts)]
    return chance.choice([view, view[0], view[:, :1].expand(-1, 4, -1), view.unfold(0, 1, 2)])


@FORMS
@pytest.mark.parametrize("block", [16, 1 << 20])
def test_any_view_of_a_shared_storage(zipped, block, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_BYTES", block)
    base, chance = torch.randn(5, 7, 6), random.Random(0)
    views = {f"v{i}": random_view(base, chance) for i in range(40)}
    views |= {"t": base[0].T, "one": base[1, 2, 3], "none": base[:0], "band": base[0].diagonal()}
    arrays = anyshard.open(write(tmp_path, views, zipped))
    assert_same(dict(arrays), {f"model/{name}": view for name, view in views.items()})


def _rows(path):
    piece = anyshard.Piece(torch.zeros(3, 5), shape=(6, 5), offset=(3 * dist.get_rank(), 0))
    anyshard.load(path, {"w": piece})
    return piece.tensor


def test_each_rank_gets_its_box_of_a_transposed_tensor(tmp_path):
    weight = torch.randn(5, 12).T[::2]
    assert_same(torch.cat(run(2, _rows, write(tmp_path, {"w": weight}))), weight)


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int64",
        "uint16",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "complex64",
        "complex128",
    ],
)
def test_dtypes(dtype, tmp_path):
    tensor = (torch.rand(3, 4) * 9).to(getattr(torch, dtype)).T
    assert_same(anyshard.open(write(tmp_path, {"x": tensor}))["model/x"], tensor)


@FORMS
@pytest.mark.parametrize("protocol", [2, 5])
def test_nested_values_keep_their_types(zipped, protocol, tmp_path):
    value = {
        "mixed": [torch.ones(2), (1, {3: torch.zeros(1), "a/b": None}), deque([1.5], 4)],
        "plain": OrderedDict(b=b"\xff\0", s={1, 2}, c=Counter(a=2), d=defaultdict(list, a=[1])),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
        "numpy": [np.arange(6).reshape(2, 3).T, np.float32(1.5), np.array(["a", "bc"])],
        "args": Namespace(lr=0.1, took=datetime.timedelta(3), day=datetime.date(2020, 1, 2)),
    }
    state = dict.fromkeys(value)
    anyshard.load(write(tmp_path, value, zipped, pickle_protocol=protocol), state)
    assert_same(state, value)


def _resume(path, layout):
    state = build(layout, seed=1)
    del state["rng"]
    assert anyshard.load(path, state).step == 3
    return gathered(state["model"], state["optimizer"]), train(state, 3)


@pytest.mark.parametrize(
    ("keys", "wrapper", "layout"),
    [
        ("model optimizer scheduler", "", "fsdp2"),
        ("model_state_dict optimizer_state_dict lr_scheduler", "module._orig_mod.", "single"),
        ("state_dict optimizer_states lr_schedulers", "", "single"),
    ],
)
def test_a_training_state_resumes(keys, wrapper, layout, tmp_path):
    state = build()
    train(state, 3)
    model = {wrapper + name: value for name, value in state["model"].state_dict().items()}
    others = [state[key].state_dict() for key in ("optimizer", "scheduler")]
    others = [[other] if keys.endswith("s") else other for other in others]
    path = write(tmp_path, dict(zip(keys.split(), [model, *others], strict=True), global_step=3))
    loaded, losses = (
        _resume(path, layout) if layout == "single" else run(2, _resume, path, layout)[0]
    )
    assert_same(loaded, gathered(state["model"], state["optimizer"]))
    assert losses == pytest.approx(train(state, 3), rel=0 if layout == "single" else 1e-5)


def test_named_parameters_need_no_positions(tmp_path):
    def stepped(order):
        model = Net()
        optimizer = torch.optim.Adam(list(model.named_parameters())[::order], torch.tensor(0.25))
        model(torch.ones(1, 2, dtype=torch.long)).sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    old, new = stepped(1), stepped(-1)
    old["optimizer"].param_groups[0]["lr"].fill_(0.5)
    path = write(tmp_path, {key: value.state_dict() for key, value in old.items()})
    anyshard.load(path, new)
    assert_same(gathered(**new), gathered(**old))
    assert_same(dict(anyshard.open(path)), gathered(**old))
    assert new["optimizer"].param_groups[0]["lr"] == 0.5


def test_keys_of_the_users_own_are_not_guessed_at(tmp_path):
    model, average = Net(), Net()
    path = write(tmp_path, {"model": model.state_dict(), "nets": {"ema": average.state_dict()}})
    with pytest.raises(anyshard.StateMismatchError, match="no name matches"):
        anyshard.load(path, {"teacher": Net()})
    anyshard.load(path, {"nets": {"ema": model}})
    assert_same(gathered(model), gathered(average))


@FORMS
def test_memory_stays_bounded(zipped, tmp_path):
    weight = torch.rand(4096, 4096)
    path, state = write(tmp_path, {"w": weight.T}, zipped), {"w": torch.empty(4096, 4096)}
    tracemalloc.start()
    anyshard.load(path, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(state["w"], weight.T)
    assert peak < 0.75 * weight.nbytes


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@FORMS
@pytest.mark.parametrize("how", ["mkdir", "eval", "nested"])
def test_a_pickle_runs_no_code(zipped, how, tmp_path):
    mark = tmp_path / "ran"
    call = Call(eval, f"open({str(mark)!r}, 'w')") if how == "eval" else Call(os.mkdir, str(mark))
    if how == "nested":
        call = Call(torch.storage._load_from_bytes, pickle.dumps(call))
    with pytest.raises(anyshard.CheckpointError, match="does not run code"):
        anyshard.load(write(tmp_path, {"w": torch.ones(1), "x": call}, zipped), {"x": None})
    with pytest.raises(anyshard.CheckpointError, match="does not run code"):
        anyshard.open(write(tmp_path, call, zipped))
    assert not mark.exists()


def test_a_dcp_index_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Call(os.mkdir, str(tmp_path / "ran"))))
    with pytest.raises(anyshard.CheckpointError, match="does not run code"):
        anyshard.open(tmp_path)
    assert not (tmp_path / "ran").exists()


def _doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return pickle.dumps(value)


@pytest.mark.parametrize(
    "data",
    [
        b"ccollections\nCounter\nN}Vupdate\nK\x01s\x86b.",  # sets an attribute of the class
        b"]q\x00h\x00a.",  # a list that contains itself
        _doubled(50),
        pickle.dumps(Call(bytearray, 1 << 40)),
        pickle.dumps(np.array([None])),
    ],
    ids=["attribute", "cycle", "doubling", "allocation", "objects"],
)
def test_allowed_names_cannot_be_misused(data):
    with pytest.raises(anyshard.CorruptCheckpointError):
        unpickle(data, "file")
    assert callable(Counter.update)


@FORMS
def test_damage_never_escapes_as_another_error(zipped, tmp_path):
    path = write(tmp_path, {"model": torch.nn.Linear(2, 3).state_dict(), "n": [1]}, zipped)
    whole, chance = path.read_bytes(), random.Random(0)
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(anyshard.CorruptCheckpointError):
            anyshard.open(path)
    refused = 0
    for _ in range(150):
        data = bytearray(whole)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        try:
            dict(anyshard.open(path))
        except anyshard.CheckpointError:
            refused += 1
    assert refused > 20


def test_a_file_without_checksums(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        path = write(tmp_path, {"w": torch.ones(9)})
    assert_same(anyshard.open(path)["model/w"], torch.ones(9))


def test_a_recompressed_archive_is_refused(tmp_path):
    with (
        zipfile.ZipFile(write(tmp_path, {"w": torch.ones(9)})) as old,
        zipfile.ZipFile(tmp_path / "new.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(anyshard.CheckpointError, match="compressed after"):
        anyshard.open(tmp_path / "new.pt")


def test_an_unknown_file_or_folder_says_what_is_there(tmp_path):
    (tmp_path / "notes.txt").write_text("hello, this is no checkpoint")
    with pytest.raises(anyshard.CheckpointError, match=r"no kind of checkpoint.*notes\.txt"):
        anyshard.open(tmp_path)
    with pytest.raises(anyshard.CheckpointError, match="no kind of checkpoint"):
        anyshard.open(tmp_path / "notes.txt")
