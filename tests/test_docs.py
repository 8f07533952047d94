"""Every code block of the manual runs, and every link leads somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.ranks import run

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
MARKS = {
    "lightning.md": pytest.mark.lightning,
    "deepspeed.md": pytest.mark.deepspeed,
    **dict.fromkeys(["transformers.md", "accelerate.md", "cli.md"], pytest.mark.slow),
}
ELSEWHERE = {
    "README.md",  # under torchrun, by test_readme.py
    "paddle.md",  # in an environment that has Paddle, by frameworks/paddle/test_cases.py
}


def blocks(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text(), re.M | re.S)


def _run_page(page, folder):
    os.chdir(folder)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
            continue
        for line in re.findall(r"^\$ anyshard (.*)", code, re.M):
            command = [sys.executable, "-m", "anyshard", *shlex.split(line, comments=True)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=120)
            assert done.returncode == 0, f"{line}: {done.stderr}"
    return len(blocks(page))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
        for page in PAGES
        if blocks(page) and page.name not in ELSEWHERE
    ],
)
def test_code_blocks_run(page, tmp_path):
    assert run(1, _run_page, page, tmp_path, backend=None) == [len(blocks(page))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
