"""`anyshard shrink`: what stays, what it refuses, and kills."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import anyshard
from anyshard.cli.commands import app
from anyshard.storage import open_store
from anyshard.storage.holds import Hold
from anyshard.storage.local import LocalStore
from support import faults, oracle
from support.shell import cli, error, files, flip, llama, report
from support.shrinking import build, check_weights, kills, restored, save_run, weights_of

COMPAT = Path(__file__).parents[1] / "compat"


@pytest.fixture
def run(tmp_path):
    return save_run(tmp_path / "run")


def is_shrunk(path):
    return report("inspect", path)["weights_only"]


def test_the_weights_the_order_and_the_metrics_stay(root, trained):
    path, before, listed = root / "checkpoint-1", files(root), report("ls", root)
    weights = {k: v for k, v in anyshard.open(path).items() if k.startswith("model/")}
    promised = report("shrink", path, "--dry-run")
    assert files(root) == before
    done = report("shrink", path)
    assert done["kept"] == promised["kept"] == ["model"]
    assert done["dropped"] == promised["dropped"] == ["loader", "optimizer", "scheduler", "tokens"]
    oracle.assert_same(dict(anyshard.open(path)), weights)
    assert report("verify", path)["checksums"]
    assert not list(path.glob("state/*.safetensors"))
    assert (path / "docs/card.md").read_bytes() == b"hello"
    listed["checkpoints"][0] |= {"weights_only": True, "bytes": done["bytes"]}
    assert report("ls", root)["checkpoints"] == listed["checkpoints"]
    assert "committed, weights only" in cli("ls", root).stdout
    assert "weights only" in cli("inspect", path).stdout
    after = files(root)
    assert report("shrink", path)["dropped"] == [] and files(root) == after
    flip(next(path.glob("model-*")))
    cli("verify", path, status=1)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("key", ["optimizer", "epoch"])
def test_asking_for_more_than_the_weights_says_why_not(run, key, strict):
    cli("shrink", run / "checkpoint-1")
    state = build(7)
    with pytest.raises(anyshard.StateMismatchError, match=f"weights only.*has no {key}"):
        anyshard.load(run / "checkpoint-1", {k: state[k] for k in ("model", key)}, strict=strict)
    oracle.assert_same(weights_of(state), weights_of(build(7)))
    check_weights(run / "checkpoint-1", 1)


def test_so_does_the_drop_in_for_dcp(tmp_path):
    from anyshard.integrations import dcp

    def dicts(seed):
        return {key: build(seed)[key].state_dict() for key in ("model", "optimizer")}

    dcp.save(dicts(1), checkpoint_id=tmp_path)
    assert report("shrink", tmp_path)["dropped"] == ["optimizer"]
    found = dicts(2)
    with pytest.raises(BaseException, match=r"weights only.*has no optimizer"):  # DCP's base class
        dcp.load(found, checkpoint_id=tmp_path)
    dcp.load({"model": found["model"]}, checkpoint_id=tmp_path)
    oracle.assert_same(found["model"], dicts(1)["model"])


def test_a_new_head_or_module_is_still_only_missing(run):
    cli("shrink", run / "checkpoint-1")
    state = {"net": build()["model"].append(torch.nn.Linear(2, 2)), "critic": torch.nn.PReLU()}
    found = anyshard.load(run / "checkpoint-1", state, strict=False, rename={"^model/": "net/"})
    assert found.missing == ["critic/weight", "net/2.bias", "net/2.weight"]


def test_a_converted_copy_is_weights_only_too(run, tmp_path):
    cli("shrink", run / "checkpoint-1")
    cli("convert", run / "checkpoint-1", tmp_path / "other/checkpoint-1")
    assert is_shrunk(tmp_path / "other")
    check_weights(tmp_path / "other", 1)


@pytest.mark.parametrize("options", [{"weights": None}, {"compress": "lossless"}])
def test_modules_and_averages_in_state_files_stay(tmp_path, options):
    state = build(1)
    average = {name: tensor + 1 for name, tensor in state["model"].state_dict().items()}
    others = {"average": average, "adam": state["optimizer"].state_dict(), "replay": np.ones(9)}
    anyshard.save(tmp_path / "checkpoint-1", state | others, **options)
    done = report("shrink", tmp_path / "checkpoint-1", "--force")
    assert done["kept"] == ["average", "ema", "model"] and done["bytes"] < done["bytes_before"]
    cli("verify", tmp_path)
    check_weights(tmp_path, 1)
    found = {"average": None}
    anyshard.load(tmp_path, found)
    oracle.assert_same(found["average"], average)


def test_so_do_weights_that_no_module_holds(tmp_path):
    model, prompt = build()["model"], torch.nn.Parameter(torch.randn(3))
    optimizer = torch.optim.AdamW([*model.parameters(), prompt])
    prompt.sum().backward()
    optimizer.step()
    critic = dict(torch.nn.Linear(5, 7).state_dict())
    train = {"actor": model, "critic": critic, "optimizer": optimizer, "epoch": 3}
    anyshard.save(tmp_path, {"train": train, "prompt": prompt, "replay": torch.ones(9)})
    assert report("shrink", tmp_path)["dropped"] == ["replay", "train/epoch", "train/optimizer"]
    found = {"train": {"critic": {k: v * 0 for k, v in critic.items()}}, "prompt": torch.zeros(3)}
    anyshard.load(tmp_path, found, strict=False)
    oracle.assert_same(found, {"train": {"critic": critic}, "prompt": prompt.detach()})
    with pytest.raises(anyshard.StateMismatchError, match=r"weights only.*has no train/epoch"):
        anyshard.load(tmp_path, {"train": {"actor": model, "epoch": 0}}, strict=False)


@pytest.mark.parametrize(
    ("specimen", "kept"),
    [("masters", ["model"]), ("masters-alone", ["master", "model"]), ("int4", ["model"])],
)
def test_masters_stay_only_as_the_only_copy(tmp_path, specimen, kept):
    path = shutil.copytree(COMPAT / "v1" / specimen, tmp_path / "copy")
    assert report("shrink", path)["kept"] == kept
    cli("verify", path)
    before = anyshard.open(COMPAT / "v1" / specimen)
    expected = {name: before[name] for name in before if name.partition("/")[0] in kept}
    oracle.assert_same(dict(anyshard.open(path)), expected)


def test_frozen_files_stay_shared_and_the_next_save_takes_them_over(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(2, 2))
    model[0].requires_grad_(False)
    state = {"model": model, "optimizer": torch.optim.SGD(model[1].parameters())}
    with anyshard.Checkpointer(tmp_path / "all") as checkpoints:
        checkpoints.save(1, state).result()
        cli("shrink", tmp_path / "all/checkpoint-1", "--force")
        checkpoints.save(2, state)
    assert max(file.stat().st_nlink for file in tmp_path.glob("all/checkpoint-1/model-*")) == 2
    cli("verify", tmp_path / "all", "--all")

    anyshard.save(tmp_path / "trainable", state, only="trainable")
    cli("shrink", tmp_path / "trainable")
    assert sorted(anyshard.open(tmp_path / "trainable")) == ["model/1.bias", "model/1.weight"]
    anyshard.load(tmp_path / "trainable", {"model": model}, only="trainable")


@pytest.mark.slow
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("kind", ["Llama", "Mixtral", "lora"])
def test_it_opens_in_transformers(tmp_path, kind, by_hand):
    import peft

    def base(seed):
        return llama(torch.bfloat16, seed, "Llama" if kind == "lora" else kind)

    model, path = base(0), tmp_path / "saved"
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    anyshard.save(path, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    if by_hand:
        shutil.rmtree(path / "state")
    size = report("shrink", path)["bytes"]
    assert size == sum(
        len(data) for n, data in files(path).items() if data and n != "anyshard.json"
    )
    cli("verify", path)
    if kind == "lora":
        opened = peft.PeftModel.from_pretrained(base(0), path)
    else:
        opened = type(model).from_pretrained(path, dtype=torch.bfloat16)
    oracle.assert_same(oracle.gathered(opened), oracle.gathered(model))


def test_what_it_refuses_stays_as_it_is(run, tmp_path):
    anyshard.save(tmp_path / "values", {"x": np.ones(3)})
    for name in ("step-1", "step-2", "b.ckpt", "a.ckpt"):
        anyshard.save(tmp_path / name[-1].replace("2", "1") / name, build())
    for name in ("checkpoint_0", "checkpoint_1", "global_step_1/actor", "global_step_2/actor"):
        anyshard.save(tmp_path / "numbered" / name, build())
    anyshard.save(tmp_path / "t/c.ckpt", {"model": build()["model"]})
    (tmp_path / "latest").symlink_to(run / "checkpoint-1")
    next(run.glob("checkpoint-3/state/rank-*.safetensors")).unlink()
    before = files(tmp_path)
    for path, why in {
        run: "is a run's root",
        run / "checkpoint-2": "would resume from",
        run / "checkpoint-3": "is incomplete here",
        run / "checkpoint-9": "no finished checkpoint",
        tmp_path / "nothing/checkpoint-1": "no finished checkpoint",
        tmp_path / "latest": "is a link",
        tmp_path / "values": "would leave nothing",
        tmp_path / "1/step-2": "would resume from",
        tmp_path / "t/a.ckpt": "would resume from",
        tmp_path / "numbered/checkpoint_1": "would resume from",
        tmp_path / "numbered/global_step_2/actor": "would resume from",
    }.items():
        assert why in error("shrink", path)
    assert "has weights in" in error("shrink", run / "checkpoint-3", "--force")
    assert files(tmp_path) == before
    for name in ("1/step-1", "t/b.ckpt", "numbered/checkpoint_0", "numbered/global_step_1/actor"):
        cli("shrink", tmp_path / name)


def test_damaged_weights_are_not_copied(run):
    path = run / "checkpoint-1"
    file = next(path.glob("state/rank-*.safetensors"))
    flip(file, file.read_bytes().index(build(1)["ema"][0].weight.detach().numpy().tobytes()))
    before = files(run)
    assert "fail their checksum" in error("shrink", path)
    assert files(run) == before


def test_a_held_checkpoint_waits(run):
    before, hold = files(run / "checkpoint-1"), Hold(open_store(run / "checkpoint-1"), "any")
    assert "is held" in error("shrink", run / "checkpoint-1")
    assert report("prune", run, "--keep", 1, "--weights-every", 1)["shrunk"] == ["checkpoint-2"]
    assert files(run / "checkpoint-1") == before
    hold.release()
    cli("shrink", run / "checkpoint-1")


def test_a_reader_hears_that_it_was_replaced_and_not_that_it_is_damaged(run):
    reader = anyshard.open(run / "checkpoint-1")
    cli("shrink", run / "checkpoint-1")
    with pytest.raises(anyshard.CorruptCheckpointError, match="removed or replaced"):
        reader["optimizer/model/0.weight/exp_avg"]


def test_after_any_kill_it_is_whole_or_shrunk_and_gets_cleaned(tmp_path):
    run = save_run(tmp_path / "run", [1, 2])
    whole = files(run)
    with kills(run, tmp_path / "kills") as copies:
        cli("shrink", run / "checkpoint-1")
    shrunk, outcomes = files(run), []
    for copy in copies:
        path = copy / "checkpoint-1"
        cli("verify", path)
        check_weights(path, 1)
        outcomes.append(is_shrunk(path))
        again = shutil.copytree(copy, tmp_path / "again" / copy.name)
        cli("shrink", again / "checkpoint-1")
        assert files(again) == shrunk
        save_run(copy, [3])
        expected = shrunk if outcomes[-1] else whole
        assert files(path) == {k[13:]: v for k, v in expected.items() if "checkpoint-1/" in k}
    assert outcomes == sorted(outcomes) and min(map(outcomes.count, (False, True))) >= 3


def test_a_full_disk_at_any_point_loses_nothing(tmp_path):
    run = save_run(tmp_path / "run", [1, 2])
    for count in range(100):
        copy = shutil.copytree(run, tmp_path / str(count))
        full = faults.After(count, faults.TAKES_SPACE, faults.failing(errno.ENOSPC))
        with faults.intercept(copy / "checkpoint-1", full):
            result = CliRunner().invoke(app, ["shrink", str(copy / "checkpoint-1")])
        assert result.exit_code == (2 if full.struck else 0), result.output
        cli("verify", copy / "checkpoint-1")
        if not full.struck:
            break
    assert 5 < count < 99


def test_a_write_back_mount_keeps_the_state_until_the_next_cleaning(run, monkeypatch):
    monkeypatch.setattr(LocalStore, "write_back", True)
    old = next(run.glob("checkpoint-1/state/rank-*.safetensors"))
    assert "would resume from" in error("shrink", run / "checkpoint-2")
    assert "run this again" in cli("shrink", run / "checkpoint-1").stderr
    assert old.exists() and is_shrunk(run / "checkpoint-1")
    cli("shrink", run / "checkpoint-1")
    assert not old.exists()
    check_weights(run / "checkpoint-1", 1)


@pytest.mark.parametrize("was_shrunk", [False, True])
def test_deleting_the_state_by_hand_is_reported_and_cured(run, tmp_path, was_shrunk):
    path = run / "checkpoint-1"
    if was_shrunk:
        cli("shrink", path)
    shutil.rmtree(path / "state")
    cure = "`anyshard shrink`"
    assert cure in error("convert", path, tmp_path / "hf", "--to", "hf")
    assert cure in report("ls", run)["checkpoints"][0]["problem"]
    with pytest.raises(anyshard.CorruptCheckpointError, match=cure):
        anyshard.load(path, {"model": build()["model"]})
    spoilt = shutil.copytree(path, tmp_path / "spoilt")
    flip(next(spoilt.glob("model-*")))
    assert "fail their checksum" in error("shrink", spoilt)

    with kills(path, tmp_path / "kills") as copies:
        assert "ema/0.bias" in cli("shrink", path).stderr  # which is lost
    for copy in copies:
        cli("shrink", copy)
        assert files(copy) == files(path)
    cli("verify", path)
    cli("convert", path, tmp_path / "hf", "--to", "hf")
    found = load_file(tmp_path / "hf/model.safetensors")
    oracle.assert_same(found, dict(build(1)["model"].state_dict()))


def test_that_has_no_cure_if_the_masters_were_the_only_copy(tmp_path):
    path = shutil.copytree(COMPAT / "v1/masters-alone", tmp_path / "copy")
    shutil.rmtree(path / "state")
    assert "had the only copy" in error("shrink", path)


def test_saving_the_model_over_an_old_step_shrinks_it(run, caplog):
    listed = report("ls", run)["checkpoints"]
    anyshard.save(run / "checkpoint-1", {key: build(1)[key] for key in ("model", "ema")})
    (warning,) = caplog.messages
    assert "becomes weights only" in warning
    found = report("ls", run)["checkpoints"]
    assert [(row["name"], row["metrics"]) for row in found] == [
        (row["name"], row["metrics"]) for row in listed
    ]
    assert [row["weights_only"] for row in found] == [True, False, False]
    check_weights(run / "checkpoint-1", 1)
    assert restored(run) == 3
    assert report("prune", run, "--keep", 2, "--dry-run")["removed"] == ["checkpoint-1"]
    anyshard.save(run / "checkpoint-2", build(2))  # a whole state still rolls the run back
    assert restored(run) == 2


def test_over_s3(server):
    url = save_run(f"{server.url()}/run", keep=anyshard.Keep(last=2, weights_every=1))
    cli("shrink", f"{url}/checkpoint-2")
    assert [row["weights_only"] for row in report("ls", url)["checkpoints"]] == [True, True, False]
    for step in (1, 2):
        check_weights(f"{url}/checkpoint-{step}", step)
        stored = [key for key in server.keys(url) if f"checkpoint-{step}/" in key]
        assert len(stored) == report("verify", f"{url}/checkpoint-{step}")["files"]
    assert restored(url) == 3
