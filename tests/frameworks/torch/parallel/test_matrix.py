"""Every layout resumes as every other: bit for bit, and then training as the whole model does."""

import re
from functools import cache

import pytest
import torch

import anyshard
from support.needs import REPOSITORY
from support.oracle import assert_same
from support.ranks import run
from support.seeded import partners

from .jobs import FIELDS, LAYOUTS, Job, build, initial_weights, numbered

pytestmark = pytest.mark.timeout(900)  # the first test saves every source

STEPS = 2
QUICK = ["One process", "FSDP1", "FSDP2", "DTensor TP", "Declared TP", "Pipeline"]


def joined(ranks):
    """One vector for each field, by serial number. Every element is held, and copies agree."""
    whole = {}
    for field in FIELDS:
        numbers, values = map(torch.cat, zip(*(r[field] for r in ranks if field in r), strict=True))
        numbers, values = numbers[numbers > 0], values[numbers > 0]
        whole[field] = torch.zeros_like(initial_weights()).index_put((numbers,), values)
        assert len(numbers.unique()) == len(whole[field]) - 1, f"some {field} is on no rank"
        assert_same(values, whole[field][numbers], field)
    return whole


@cache
def unsharded(steps):
    job = Job(numbered())
    job.assign(initial_weights())
    for _ in range(steps):
        job.step()
    return joined([job.held()])


def _save(name, root):
    job = build(name)
    job.assign(initial_weights())
    for _ in range(STEPS):
        job.step()
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(STEPS, job.state)
        saved = job.held()
        job.step()
    return saved, job.held()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def source(name):
        root = tmp_path_factory.mktemp("run")
        saved, later = zip(*run(LAYOUTS[name].world, _save, name, root), strict=True)
        return root, joined(saved), joined(later)

    return source


def _resume(name, roots):
    job, results = build(name), []
    for turn, root in enumerate(roots):
        job.assign(torch.full_like(initial_weights(), torch.nan).index_fill(0, torch.tensor(0), 0))
        if turn % 2:  # else the last source's state is there to be overwritten
            job.forget()
        report = anyshard.load(root, job.state, share_reads=turn % 3 == 2)
        assert (report.step, report.missing, report.unexpected) == (STEPS, [], [])
        loaded = job.held()
        job.step()
        results.append((loaded, job.held()))
    return results


def check(target, names, source):
    ranks = run(LAYOUTS[target].world, _resume, target, [source(n)[0] for n in names], deadline=600)
    for name, *results in zip(names, *ranks, strict=True):
        loaded, later = map(joined, zip(*results, strict=True))
        assert_same(loaded, source(name)[1], f"from {name}")
        torch.testing.assert_close(
            later, unsharded(STEPS + 1), rtol=1e-4, atol=1e-6, msg=f"from {name}: {{}}".format
        )
        if name == target:
            assert_same(later, source(name)[2], "the step after resuming")


def rows(names):
    return [pytest.param(name, marks=marks(name), id=re.sub(r"\W+", "-", name)) for name in names]


def marks(name):
    if name.startswith("DeepSpeed"):
        return pytest.mark.deepspeed
    return () if name in QUICK else pytest.mark.slow


@pytest.mark.parametrize("name", rows(LAYOUTS))
def test_a_checkpoint_holds_whole_tensors_under_the_plain_names(name, source):
    root, saved, _ = source(name)
    arrays = anyshard.open(root)
    for key, numbers in numbered().named_parameters():
        assert_same(arrays[f"model/{key}"], saved["weight"][numbers.long()], key)
        for field in ("exp_avg", "exp_avg_sq"):
            assert_same(arrays[f"optimizer/model/{key}/{field}"], saved[field][numbers.long()], key)
        assert arrays[f"optimizer/model/{key}/step"] == STEPS


@pytest.mark.parametrize("target", rows(QUICK))
def test_the_basic_layouts_resume_as(target, source):
    check(target, QUICK, source)


@pytest.mark.deepspeed
@pytest.mark.parametrize("target", rows(LAYOUTS))
def test_a_seeded_choice_of_sources_resumes_as(target, source):
    check(target, partners(target, LAYOUTS, 5), source)


@pytest.mark.exhaustive
@pytest.mark.deepspeed
@pytest.mark.parametrize("target", rows(LAYOUTS))
def test_every_source_resumes_as(target, source):
    check(target, list(LAYOUTS), source)


def test_the_support_table_is_this_matrix():
    page = (REPOSITORY / "docs/layouts.md").read_text()
    table = page.partition("| Layout | Ranks in the test |")[2].partition("\n\n")[0]
    listed = [[cell.strip() for cell in row.split("|")[1:3]] for row in table.splitlines()[2:]]
    assert listed == [[name, str(row.world)] for name, row in LAYOUTS.items()]
