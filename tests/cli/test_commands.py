"""What all commands share."""

import json
import shutil
import subprocess
import sys

import numpy as np

import anyshard
from anyshard.cli.convert import OutputFormat
from anyshard.tools.convert import TARGETS
from support.shell import cli

COMMANDS = ("ls", "inspect", "verify", "diff", "convert", "average", "prune")


def test_odd_paths(trained, tmp_path, monkeypatch):
    shutil.copytree(trained[0], tmp_path / "été [bold] run")
    monkeypatch.setenv("HOME", str(tmp_path))
    for command in ("ls", "inspect", "verify", "prune"):
        cli(command, "~/été [bold] run/")
    cli("convert", "~/été [bold] run/", "~/ça va/là/")
    monkeypatch.chdir(tmp_path / "ça va" / "là")
    assert "été [bold] run" in cli("diff", "~/été [bold] run", ".").stdout
    cli("verify", "anyshard.json")


def test_names_from_files_stay_plain_text(tmp_path):
    name = "[red]x[/red]\x1b]0;title\x07\n:smile:"
    with anyshard.Checkpointer(tmp_path / "a") as checkpoints:
        checkpoints.save(1, {name: np.ones(2), "note": name}, metrics={name: 1.0})
    other = anyshard.save(tmp_path / "b", {"note": 1})
    for args, status in ((["ls"], 0), (["inspect", "--stats"], 0), (["diff", other], 1)):
        for env in ({}, {"FORCE_COLOR": "1", "TERM": "xterm"}):
            text = cli(*args, tmp_path / "a", status=status, env=env).stdout
            assert "[red]x[" in text and r"\x1b]0;title\x07\n:smile:" in text
            assert "\x1b]" not in text and "\x07" not in text
        assert "\x1b" not in cli(*args, tmp_path / "a", "--json", status=status).stdout


def test_progress_goes_to_a_terminals_stderr_only(trained):
    assert cli("verify", trained[0]).stderr == ""
    result = cli("verify", trained[0], "--json", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert "verifying" in result.stderr and json.loads(result.stdout)["ok"]


def test_every_example_in_the_help_parses():
    import typer.main

    from anyshard.cli.commands import app

    group = typer.main.get_command(app)
    for command in ((), *zip(COMMANDS)):
        examples = cli(*command, "--help").stdout.partition("Examples:")[2].strip().splitlines()
        assert examples
        for _, name, *args in map(str.split, examples):
            group.commands[name].make_context(name, args)
    assert sorted(OutputFormat) == sorted(TARGETS)


def test_no_framework_is_imported_and_help_needs_no_engine(trained, tmp_path):
    script = """if True:
        import runpy, sys
        def call(*args):
            sys.argv = ["anyshard", *args]
            try:
                runpy.run_module("anyshard", run_name="__main__")
            except SystemExit as end:
                assert not end.code, args
        run, out = sys.argv[1:]
        call("--help")
        assert not {"numpy", "rich", "anyshard.engine"} & sys.modules.keys()
        for command in ("ls", "inspect", "verify", "prune"):
            call(command, run)
        call("convert", run, out + "/a")
        call("convert", run, out + "/b", "--to", "hf")
        call("average", run, out + "/c", "--last", "2")
        call("diff", run, out + "/a")
        assert not {"torch", "transformers", "paddle"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script, trained[0], tmp_path], check=True, timeout=120)
