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
    **dict.fromkeys(
        ["transformers.md", "hugging-face.md", "accelerate.md", "cli.md"], pytest.mark.slow
    ),
}
ELSEWHERE = {
    "README.md",  # under torchrun, by test_readme.py
    "torchtitan.md",  # in its environment, by integrations/test_torchtitan.py
    "paddle.md",  # in an environment that has Paddle, by frameworks/paddle/test_cases.py
    "megatron.md",  # in its environment, by integrations/test_megatron.py
    "colossalai.md",  # on ranks that have its stubs, by integrations/test_colossalai.py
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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def leads_somewhere(target, anchor):
    """Whether the file exists and, if there is an anchor, has the heading that GitHub gives it."""
    if not target.exists() or not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.M)
    return anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        assert leads_somewhere(page.parent / path if path else page, anchor), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    pattern = r"(?<![\w/.])(?:benchmarks|examples|requirements|scripts|src|tests)/[\w/.-]*[\w/]"
    paths = re.findall(pattern, page.read_text())
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = prose(REPOSITORY / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_code_cites_pages_that_exist():
    files = [f for d in ("src", "examples", "benchmarks") for f in (REPOSITORY / d).rglob("*.py")]
    for file in files:
        for path, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", file.read_text()):
            assert leads_somewhere(REPOSITORY / path, anchor), f"{file}: {path}#{anchor}"
