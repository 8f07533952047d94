"""A stream's position counts one rank's samples, so it cannot move to another number of ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist

import anyshard
from support.ranks import run

pytestmark = pytest.mark.datasets

SAMPLES = 48
KINDS = ("stream", "loader", "wrapper", "holder")


def stream():
    import datasets
    from datasets.distributed import split_dataset_by_node

    data = datasets.Dataset.from_dict({"n": range(SAMPLES)}).to_iterable_dataset(num_shards=4)
    if not dist.is_initialized():
        return data
    return split_dataset_by_node(data, dist.get_rank(), dist.get_world_size())


class Counted(torch.utils.data.IterableDataset):
    """Keeps a count of its own, which says nothing of what it reads from."""

    def __init__(self, inner):
        self.inner, self.at = inner, 0

    def __iter__(self):
        for sample in itertools.islice(self.inner, self.at, None):
            self.at += 1
            yield sample

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Trainer:
    """Is no data source, but has one, whose position it may save."""

    def __init__(self, data, with_position):
        self.data, self.with_position, self.step = data, with_position, 0

    def state_dict(self):
        return {"step": self.step} | (
            {"data": self.data.state_dict()} if self.with_position else {}
        )

    def load_state_dict(self, state):
        self.step = state["step"]
        if self.with_position:
            self.data.load_state_dict(state["data"])


class Late:
    """Has neither a stream nor a position until training starts."""

    def __init__(self, position=None):
        self.position = position

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = state


def build():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return {
        "stream": stream(),
        "loader": StatefulDataLoader(stream(), batch_size=None),
        "wrapper": Counted(stream()),
        "holder": Trainer(stream(), with_position=True),
        "trainer": Trainer(stream(), with_position=False),
        "own": Counted(range(SAMPLES)),
    }


def serve(state, count=None):
    sources = {kind: state[kind].data if kind == "holder" else state[kind] for kind in KINDS}
    return {k: [sample["n"] for sample in itertools.islice(s, count)] for k, s in sources.items()}


def interrupted(path):
    state = build()
    state["trainer"].step, state["own"].at = 15, 7
    before = serve(state, 15)
    copies = {"copy": state["stream"].state_dict(), "late": Late(state["loader"].state_dict())}
    copies["beside"] = {"weight": torch.ones(2), "copy": copies["copy"]}
    anyshard.save(path, state | copies)
    anyshard.load(path, resumed := build())
    return {kind: before[kind] + after for kind, after in serve(resumed).items()}


def test_each_sample_is_served_once_or_the_load_is_refused(tmp_path, caplog):
    first, second = run(2, interrupted, tmp_path)
    state = build()
    for kind in KINDS:
        assert sorted(first[kind] + second[kind]) == list(range(SAMPLES))
        words = f"{kind} counts the batches of one of 2 ranks.*resume on as many.*load_rank_state"
        with pytest.raises(anyshard.StateMismatchError, match=words):
            anyshard.load(tmp_path, {kind: state[kind]}, strict=False)
    with pytest.raises(anyshard.StateMismatchError, match="late counts the batches"):
        anyshard.load(tmp_path, {"late": Late()})
    anyshard.load(tmp_path, {"trainer": state["trainer"]})
    assert state["trainer"].step == 15
    assert not caplog.messages
    anyshard.load(tmp_path, {"own": state["own"]})
    assert state["own"].at == 7
    assert "some are now skipped or repeated" in caplog.text
    anyshard.load(tmp_path, {"copy": None})
    assert "repeat samples from the position in: copy" in caplog.text
    anyshard.load(tmp_path, {"beside": {"weight": torch.zeros(2), "copy": None}})
    assert "repeat samples from the position in: beside/copy" in caplog.text
    weight, position = torch.zeros(2), stream().state_dict()
    for copy in ({"copy": position}, {"beside": {"weight": weight, "copy": position}}):
        with pytest.raises(anyshard.StateMismatchError, match="copy counts the batches"):
            anyshard.load(tmp_path, copy)
    assert not weight.any()
