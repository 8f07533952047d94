"""Real Megatron-Core saves and loads through our strategies. Plain collectives are the oracle."""

import os
import re
import select
import shutil
from collections import defaultdict
from contextlib import suppress

import pytest
import torch

import anyshard
from anyshard.tools.convert import convert
from support import needs, shell, stack_ranks
from support.oracle import codecs_in

pytestmark = pytest.mark.megatron

BUCKETS = {"sharding": "dp_reshardable"}
# Each is a folder, the layout of two ranks, and how `load_each` calls Megatron.
MOVES = {
    "PP2": ("ours", {"pp": 2}, "all"),
    "DP2": ("ours", {}, "default"),
    "DP2, spread": ("ours", {}, "spread"),
    "torch_dist to PP2": ("theirs", {"pp": 2}, "all"),
    "torch_dist to DP2": ("theirs", {}, ""),
    "converted": ("converted", {"tp": 2}, "default"),
}
BUCKET_MOVES = {
    "buckets": ("our-buckets", {"tp": 2, **BUCKETS}, "all"),
    "torch_dist buckets": ("their-buckets", {"tp": 2, **BUCKETS}, "all"),
}
EXPERTS = {"tp": 2, "experts": 4}
EXPERT_MOVES = {
    "experts cut": ("experts", EXPERTS, "all"),
    "expert buckets": ("our-expert-buckets", {"ep": 2, **EXPERTS, **BUCKETS}, "all"),
}
OTHERS = {
    "equal buckets": ("our-expert-buckets", EXPERTS | BUCKETS, ""),
    "equal torch_dist buckets": ("their-expert-buckets", EXPERTS | BUCKETS, ""),
    "wider": ("ours", {"tp": 2, "vocabulary": 40}, ""),
    "narrower": ("theirs", {"tp": 2, "vocabulary": 28}, ""),
    "buckets to PP2": ("our-buckets", {"pp": 2, **BUCKETS}, ""),
    "buckets by name": ("their-buckets", {"tp": 2}, ""),
    "damaged": ("damaged", {}, ""),
}


def run(world, name, *args, **kwargs):
    return stack_ranks.run("megatron", world, f"integrations.megatron_jobs.{name}", *args, **kwargs)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].tolist() == tensor.tolist(), name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    return root, run(4, "save_all", root)[0] | {"experts": run(2, "save_experts", root)[0]}


@pytest.fixture(scope="module")
def loaded(saved):
    root = saved[0]
    shell.cli("convert", root / "theirs", root / "converted")
    file = max(shutil.copytree(root / "ours", root / "damaged").glob("state/*.safetensors"))
    shell.flip(file, at=file.stat().st_size * 3 // 4)
    cases = (MOVES | BUCKET_MOVES | EXPERT_MOVES | OTHERS).items()
    sizes = ("tp", "pp", "ep")
    cases = dict(sorted(cases, key=lambda case: [case[1][1].get(n, 1) for n in sizes]))
    return run(2, "load_each", {n: (root / name, *rest) for n, (name, *rest) in cases.items()})


def test_training_goes_on_bit_for_bit(saved):
    assert_same(saved[1]["resumed"], saved[1]["next"])


def test_the_options_reach_the_save(saved):
    root, found = saved
    assert codecs_in(root / "our-buckets") == {"zstd"} and not codecs_in(root / "ours")
    assert found["reported"] == [str(root / "our-buckets")]


@pytest.mark.parametrize("case", MOVES | BUCKET_MOVES | EXPERT_MOVES)
def test_the_model_and_the_optimizer_move(saved, loaded, case):
    expected = saved[1][
        "saved" if case in MOVES else "buckets" if case in BUCKET_MOVES else "experts"
    ]
    for rank in loaded:
        assert rank[case]["error"] is None and rank[case]["has_stream"]
        assert not any(rank[case]["before"][n].tolist() == t.tolist() for n, t in expected.items())
        assert_same(rank[case]["after"], expected)


@pytest.mark.parametrize(("case", "rows"), [("wider", 40), ("narrower", 28)])
def test_a_vocabulary_is_padded_with_zeros_or_cut(saved, loaded, case, rows):
    expected = {
        name: torch.nn.functional.pad(tensor, (0, 0, 0, rows - 32))
        if name.startswith(("embedding.word", "output_layer"))
        else tensor
        for name, tensor in saved[1]["saved"].items()
    }
    assert_same(loaded[0][case]["after"], expected)


@pytest.mark.parametrize(
    ("case", "cure"),
    [
        ("buckets to PP2", "'fully_reshardable'"),
        ("buckets by name", "load_content_metadata"),
        ("equal buckets", "the expert parallel size is 1 here and 2 in the checkpoint"),
        ("equal torch_dist buckets", "the shard shape of decoder.layers.mlp.experts"),
    ],
)
def test_buckets_that_cannot_be_matched_are_refused(loaded, case, cure):
    for rank in loaded:
        assert "StateMismatchError" in rank[case]["error"] and cure in rank[case]["error"]
        assert_same(rank[case]["after"], rank[case]["before"])


def test_a_flipped_bit_is_found(loaded):
    assert all("CorruptCheckpointError" in rank["damaged"]["error"] for rank in loaded)


def test_an_async_save_keeps_megatrons_queue_waiting(tmp_path):
    for found in run(2, "save_in_background", tmp_path):
        assert found["held"] == ([], False)
        assert found["finalized"] == [0, 1]
        assert "was not finalized" in found["again"]
        assert found["read"] == [(step, [step]) for step in (1, 2, 3, 4)]


def test_a_failed_save_is_raised_on_all_ranks_and_keeps_the_checkpoint(tmp_path):
    for error, kept, later in run(2, "fail_in_background", tmp_path):
        assert "no disk" in error
        assert (kept, later) == ((1, [1]), (3, [3]))
    assert len(list(tmp_path.glob("common-*.pt"))) == 1


def ends(pid):
    """Whether a process that is not our child ends within a minute."""
    with suppress(ProcessLookupError), open(os.pidfd_open(pid)) as handle:
        return bool(select.select([handle], [], [], 60)[0])
    return True


def test_a_kill_never_mixes_two_saves(tmp_path):
    run(2, "die_in_saves", tmp_path, may_die=True)
    waiters = [int(file.name.partition("-")[2]) for file in tmp_path.glob("waiter-*")]
    assert len(waiters) == 2 and all(map(ends, waiters))
    (found,) = run(1, "after_the_kill", tmp_path)
    assert found["old"] == found["cured"] == (1, [1])
    assert "not a distributed checkpoint" in found["new"]
    assert found["saved again"] == (3, [3])
    assert "is not the one that was saved with its tensors" in found["mixed"]


def test_the_code_of_the_manual_runs(tmp_path):
    page = (needs.REPOSITORY / "docs/megatron.md").read_text()
    run(2, "run_page", "".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), tmp_path)
    for name in ("iter_0000100", "iter_0000200"):
        assert shell.report("inspect", tmp_path / name)["step"] == 100


def test_a_name_that_has_moved_is_named():
    (error,) = run(1, "import_without", "register_default_strategy")
    assert re.match(r"ImportError: .*base\.register_default_strategy.*megatron-core 0\.16", error)


def test_a_folder_changes_from_one_strategy_to_the_other(tmp_path):
    for found in run(2, "change_strategies", tmp_path):
        assert found["finished"] == found["killed"] == (2, [2])
        assert all("not a distributed checkpoint" in found[n] for n in ("refused", "both"))
        assert "without a sharded_strategy" in found["back"] and found["cured"] == [[2] * 3] * 4
    for name in ("finished", "killed"):
        shell.cli("verify", tmp_path / name)
    kept = {file.parent.name for file in tmp_path.glob("*/*.distcp")}
    assert kept == {"refused", "back"}


def test_what_training_scripts_call_works_on_our_folders(tmp_path):
    for found in run(2, "as_training_scripts_do", tmp_path):
        assert found == {
            "is_checkpoint": True,
            "iteration": 1,
            "content": {"a": 1},
            "shapes": {"table": (8, 3)},
            "extras": (None, [0, 1, 2], b"ab"),
        }


def test_edges(tmp_path):
    results = run(2, "edges", tmp_path)
    assert [found["padded"] for found in results] == [[1] * 8 + [0], [0] * 9]
    for found in results:
        assert found["replicas"] == 10
        assert found["plain"] == [[1, 1, 1]] * 8
        assert "(10, 3) here and (8, 3) in the checkpoint" in found["shape"]
        assert "cast=True" in found["lossy"] and found["cast"] == [1]
        assert "StateMismatchError" in found["lacking"] and "model/copy" in found["lacking"]
        assert found["lenient"] == (set(), {"copy"})
        assert found["twice"] == [[1], [1]]
        assert "table cannot be saved or loaded: it has a flattened_range" in found["flat"]
        assert "('load_sharded', 'anyshard', 1)" in found["unregistered"]


def layered(whole):
    """The gathered tensors under a checkpoint's names, with the layers stacked."""
    stacks = defaultdict(dict)
    for name, tensor in whole.items():
        path, _, field = name.partition("/")
        path = path.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        path = path.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        prefix = f"optimizer/optimizer.state.{field}." if field else "model/"
        layer = re.search(r"\.\d+", path)
        stacks[prefix + re.sub(r"\.\d+", "", path)][layer and layer[0]] = tensor
    del stacks["model/steps"], stacks["model/iteration"]
    return {
        name: parts[None] if None in parts else torch.stack([parts[n] for n in sorted(parts)])
        for name, parts in stacks.items()
    }


@pytest.mark.parametrize("name", ["theirs", "ours"])
def test_open_needs_no_megatron(saved, name):
    arrays = anyshard.open(saved[0] / name)
    found = {n: arrays[n] for n in arrays if n.startswith(("model/", "optimizer/"))}
    expected = layered(saved[1]["saved"])
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert found[key].astype("float32").tolist() == tensor.tolist(), key


def module_like(weights):
    """A module that has just these parameters, all zero."""
    module = torch.nn.Module()
    for name, tensor in weights.items():
        owner = module
        for part in name.split(".")[:-1]:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        setattr(owner, name.split(".")[-1], torch.nn.Parameter(torch.zeros_like(tensor)))
    return module


@pytest.mark.parametrize(("name", "oracle"), [("theirs", "saved"), ("their-buckets", "buckets")])
def test_a_module_gets_a_tensor_for_each_layer(saved, name, oracle):
    weights = {n: tensor for n, tensor in saved[1][oracle].items() if "." in n and "/" not in n}
    model = module_like(weights)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(anyshard.StateMismatchError, match=r"Megatron's optimizer \(.*LoadStrategy"):
        anyshard.load(saved[0] / name, {"model": model, "optimizer": optimizer})
    assert anyshard.load(saved[0] / name, {"model": model}).step == 2
    assert_same(model.state_dict(), weights)


def test_a_gpt_model_itself_loads_only_if_it_is_whole(saved):
    for errors, weights in run(2, "load_module", saved[0] / "theirs", [{"pp": 2}, {"tp": 2}, {}]):
        assert "decoder.layers has 2 layers here and 4 in the checkpoint" in errors[0]
        assert "StateMismatchError" in errors[1] and errors[2] is None
        expected = {n: t for n, t in saved[1]["saved"].items() if "." in n and "/" not in n}
        assert_same(weights, expected)


@pytest.mark.parametrize("name", ["theirs", "ours"])
def test_weights_for_transformers_come_with_a_warning(saved, tmp_path, name, caplog):
    convert(str(saved[0] / name), str(tmp_path / "hf"), "hf")
    assert "transformers cannot load them" in caplog.text
    assert os.listdir(tmp_path / "hf") == ["model.safetensors"]


def test_the_command_line_reads_both_kinds(saved, tmp_path):
    theirs, ours = saved[0] / "theirs", saved[0] / "ours"
    for folder, format in ((theirs, "Megatron"), (ours, "anyshard")):
        found = shell.report("inspect", folder)
        assert (found["format"], found["step"]) == (format, 2)
        shell.cli("verify", folder)
        shell.cli("convert", folder, tmp_path / f"{format}.pt", "--to", "torch")
        weights = torch.load(tmp_path / f"{format}.pt")["model"]
        expected = {n: t for n, t in layered(saved[1]["saved"]).items() if n.startswith("model/")}
        assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
        assert_same({f"model/{key}": tensor for key, tensor in weights.items()}, expected)
    differences = shell.report("diff", ours, theirs, status=1)["differences"]
    assert [one["name"] for one in differences] == ["common", "objects/stream%2Fshard_0_1/rerun"]
