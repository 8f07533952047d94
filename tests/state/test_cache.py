"""A save that reuses the last one's description gives what a first save would."""

import gc
import json
import random
import threading
import traceback
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

import anyshard
from anyshard.engine.save import snapshot
from anyshard.frameworks.torch import tensors
from anyshard.run import saver
from anyshard.state.flatten import flatten
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.options import SaveOptions
from anyshard.state.tree import build_tree, find_nodes
from support import models
from support.mutations import MUTATIONS, build, step
from support.oracle import assert_same, gathered
from support.ranks import run
from support.seeded import SEED

OVERLAP = SaveOptions(overlap=True)


def described(state, options, cache=None):
    """All that the engine gets from a request, or the error."""
    try:
        tree = (build_tree if cache is None else find_nodes)(state, options.weights)
        request = flatten(tree, options, cache=cache)
    except anyshard.CheckpointError as error:
        return str(error)
    items = {
        spec: (local.layout, local.timing, local.device, local.data.tobytes())
        for spec, local in request.items
    }
    if cache is not None:
        cache.release()
    return items, replace(request, items=[], checks=[])


def assert_noticed(state, change, options=OVERLAP):
    cache = DescriptionCache()
    before = described(state, options, cache)
    with mock.patch.object(tensors, "local_of", side_effect=AssertionError):
        assert described(state, options, cache) == before
    options = change(state) or options
    after = described(state, options, cache)
    assert after != before
    assert after == described(state, options) == described(state, options, cache)


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_change_is_noticed(name):
    assert_noticed(build(), lambda state: MUTATIONS[name](state) and None)


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, checkpoint_wrapper])
def test_a_change_within_a_wrapper_is_noticed(wrap):
    inner = nn.Linear(2, 2)
    assert_noticed({"model": wrap(inner)}, lambda _: inner.requires_grad_(False) and None)


def test_masters_that_another_optimizer_keeps_are_noticed():
    model = nn.Linear(2, 2).bfloat16()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    other = torch.optim.Adam(model.parameters())
    assert_noticed(state, lambda _: anyshard.offload(other, master_weights=True) and None)


@pytest.mark.parametrize(
    "change",
    [{"weights": "average"}, {"only": "trainable"}, {"compress": "int8"}, {"overlap": False}],
    ids=str,
)
def test_other_options_are_noticed(change):
    state = build()
    state["average"].requires_grad_(False)
    assert_noticed(state, lambda _: replace(OVERLAP, **change))


def test_a_selection_that_changes_is_noticed():
    chosen = ["/a."]
    for only in (chosen, lambda name: any(part in name for part in chosen)):
        del chosen[1:]
        assert_noticed(build(), lambda _: chosen.append("/b."), SaveOptions(only=only))


def llama():
    sizes = {"vocab_size": 9, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=1))


@pytest.mark.parametrize("config", ["config", "generation_config"])
def test_a_change_of_a_models_config_is_noticed(config):
    assert_noticed({"model": llama()}, lambda s: setattr(getattr(s["model"], config), "note", 1))


def test_changes_of_adapters_are_noticed():
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2))
    state = {"model": model}
    assert_noticed(state, lambda _: setattr(model.peft_config["default"], "lora_alpha", 3))
    assert_noticed(state, lambda _: model.add_adapter("other", peft.LoraConfig(r=1)))
    assert_noticed(state, lambda _: model.set_adapter("other"))


def saved(checkpoints, number, state):
    """What is in the checkpoint, or the error."""
    try:
        path = Path(checkpoints.save(number, state).result())
    except anyshard.CheckpointError as error:
        return str(error)
    manifest = json.loads((path / "anyshard.json").read_text())
    varying = ("token", "created", "sequence", "lineage", "files", "extras", "checksum")
    same = {key: value for key, value in manifest.items() if key not in varying}
    files = [(path / file["path"]).read_bytes() for file in manifest["files"]]
    return same, files


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]
)
def test_after_random_changes_an_old_checkpointer_saves_what_a_new_one_does(seed, tmp_path):
    rng, overlap = random.Random(f"{SEED} {seed}"), bool(seed % 2)
    names = [name for name in MUTATIONS if name != "freed"]  # using that tensor would crash
    state, successes = build(), 0
    with anyshard.Checkpointer(tmp_path / "old", overlap=overlap, keep=1) as old:
        for number in range(20):
            if number % 5 == 0:  # or else some change would soon rule out all caching
                state = build()
            else:
                with suppress(Exception):  # an earlier change may have taken its target away
                    MUTATIONS[rng.choice(names) if number % 5 > 1 else "step"](state)
            with anyshard.Checkpointer(tmp_path / f"new-{number}", overlap=overlap) as new:
                ours, theirs = saved(old, number, state), saved(new, number, state)
            assert ours == theirs
            successes += not isinstance(ours, str)
    assert successes >= 8


@pytest.mark.parametrize("overlap", [False, True])
def test_nothing_is_kept_alive_between_saves(overlap, tmp_path):
    state = build()
    model = state["model"]
    with anyshard.Checkpointer(tmp_path, overlap=overlap) as checkpoints:
        for number in range(2):
            checkpoints.save(number, state)
        checkpoints.wait()
        memory = weakref.ref(model["a"].weight.untyped_storage())
        model["a"].weight.data = torch.zeros(4, 4)
        assert memory() is None
        moment = state["optimizer"].state[model["b"].weight]["exp_avg"]
        alive = [model, model["b"].weight, moment, moment.untyped_storage(), state["optimizer"]]
        alive = list(map(weakref.ref, alive))
        del state, model, moment
        gc.collect()
        assert [ref() for ref in alive] == [None] * 5


@pytest.mark.parametrize("option", ["overlap", "offload"])
def test_memory_that_has_been_copied_is_not_kept_while_it_is_written(option, monkeypatch, tmp_path):
    state = build()
    if option == "offload":
        anyshard.offload(state["optimizer"])
    weight, write_files = state["model"]["a"].weight, saver.write_files
    reached, gate = threading.Event(), threading.Event()

    def write_later(transaction, staged, *args):
        assert staged.snapshot.copied.wait(60)
        reached.set()
        gate.wait(60)
        return write_files(transaction, staged, *args)

    with anyshard.Checkpointer(tmp_path, overlap=option == "overlap") as checkpoints:
        checkpoints.save(1, state).result()
        monkeypatch.setattr(saver, "write_files", write_later)
        checkpoints.save(2, state)
        assert reached.wait(60)
        memory = weakref.ref(weight.untyped_storage())
        weight.data = torch.zeros(4, 4)
        is_kept = memory() is not None
        gate.set()
    assert not is_kept


def test_a_traceback_with_locals_reads_no_memory_of_an_earlier_save(tmp_path):
    model = nn.Module()
    model.register_buffer("table", torch.tensor([123456789], dtype=torch.int32))
    old = model.table  # had it been freed, reading it could crash
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": model}).result()
        model.to("meta")
        with pytest.raises(anyshard.CheckpointError, match="meta device") as caught:
            checkpoints.save(2, {"model": model})
    frames = [frame for frame, _ in traceback.walk_tb(caught.value.__context__.__traceback__)]
    assert "add_part" in [frame.f_code.co_name for frame in frames]
    assert f"array([{old.item()}]" not in repr([frame.f_locals for frame in frames])


@pytest.mark.parametrize("what", ["parameter", "moment", "rebound"])
def test_a_later_overlapped_save_notices_changes_and_keeps_its_memory(what, monkeypatch, tmp_path):
    state = models.build()
    models.train(state)
    weight, expected = state["model"].gate.weight, gathered(state["model"], state["optimizer"])
    with anyshard.Checkpointer(tmp_path, overlap=True) as checkpoints:
        checkpoints.save(1, state).result()
        gate, take_rest = threading.Event(), snapshot.Snapshot.take_rest
        monkeypatch.setattr(
            snapshot.Snapshot, "take_rest", lambda s: gate.wait(60) and take_rest(s)
        )
        future, memory = checkpoints.save(2, state), weakref.ref(weight.untyped_storage())
        if what == "rebound":
            weight.data = weight.data + 1
        else:
            changed = weight if what == "parameter" else state["optimizer"].state[weight]["exp_avg"]
            changed.detach().add_(1)
        is_kept = memory() is not None
        gate.set()
        assert is_kept
        if what == "rebound":
            assert_same(dict(anyshard.open(future.result())), expected)
        else:
            assert "gate.weight" in str(future.exception())


def test_the_save_after_a_restore_describes_no_tensor(tmp_path):
    state = build()
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state)
        step(state)
        with mock.patch.object(tensors, "local_of", side_effect=AssertionError):
            checkpoints.save(1, state).result()


def _adam(shared_step=False):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    if shared_step:
        optimizer.state[model.bias]["step"] = optimizer.state[model.weight]["step"]
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("shared_step", [False, True])
def test_a_replaced_step_counter_is_noticed(name, shared_step):
    def replace_step(state):
        state["optimizer"].state[getattr(state["model"], name)]["step"] = torch.tensor(7.0)

    assert_noticed(_adam(shared_step), replace_step)


def test_the_save_after_a_load_describes_only_the_step_counters(tmp_path):
    state = _adam()
    expected = gathered(state["model"], state["optimizer"])
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        first = checkpoints.save(1, state).result()
        state["optimizer"].step()
        anyshard.load(first, state)
        with mock.patch.object(tensors, "local_of", wraps=tensors.local_of) as local_of:
            assert_same(dict(anyshard.open(checkpoints.save(2, state).result())), expected)
        assert [call.args[0].shape for call in local_of.call_args_list] == [(), ()]
        memory = weakref.ref(
            state["optimizer"].state[state["model"].bias]["step"].untyped_storage()
        )
    local_of.reset_mock()
    state["optimizer"].state.clear()
    assert memory() is None


def _train_and_save(root):
    expected = {}
    for layout in ("ddp", "tp", "fsdp2"):
        state = models.build(layout)
        with anyshard.Checkpointer(root / layout, overlap=True) as checkpoints:
            for number in range(3):
                models.train(state)
                expected[layout, number] = gathered(state["model"], state["optimizer"])
                if layout == "fsdp2" and number == 2:
                    state["model"].unshard()
                with mock.patch.object(tensors, "local_of", wraps=tensors.local_of) as local_of:
                    checkpoints.save(number, state)
                assert local_of.called == (number == 0)
    mesh = state["model"].gate.weight.device_mesh
    holder = nn.Module()
    holder.register_buffer("cut", distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)]))

    def place(_):
        holder.cut._spec = distribute_tensor(torch.ones(2, 2), mesh, [Replicate()])._spec

    assert_noticed({"model": holder}, place)
    return expected


def test_training_on_ranks_changes_no_description(tmp_path):
    for (layout, number), state in run(2, _train_and_save, tmp_path)[0].items():
        assert_same(dict(anyshard.open(tmp_path / layout / f"checkpoint-{number}")), state)
