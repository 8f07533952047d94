"""The drop-in's `checkpoint_options`."""

import pytest
import torch
import torch.distributed.checkpoint as real

from anyshard.integrations import dcp
from anyshard.integrations.dcp import groups
from support.oracle import codecs_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_the_options_reach_the_save(tmp_path, save):
    state, reports = {"moment": torch.arange(50_000.0)}, []
    options = {"compress": "lossless", "memory": "1kB", "timeout": 77, "on_save": reports.append}
    save(state, checkpoint_id=tmp_path / "step-7", checkpoint_options=options)
    last = groups.saver_for(None, no_dist=True)._last
    assert last.team.watchdog.timeout == 77 and last.stager.budget <= 1000
    assert codecs_in(tmp_path / "step-7") == {"zstd"}
    assert [(report.step, report.path) for report in reports] == [(7, str(tmp_path / "step-7"))]
    loaded = {"moment": torch.zeros(50_000)}
    real.load(loaded, storage_reader=dcp.Reader(tmp_path / "step-7"))
    assert torch.equal(loaded["moment"], state["moment"])

    save(state, checkpoint_id=tmp_path / "plain")  # options last for one call
    assert not codecs_in(tmp_path / "plain") and len(reports) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"overlap": True}, "no optimizer"),
        ({"compress": "int8"}, "Give 'lossless'"),
        ({"omit": "masters"}, "which tensors are master weights"),
        ({"keep": 2}, "has no option 'keep'"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, options, reason):
    with pytest.raises(ValueError, match=reason):
        dcp.async_save({"step": 1}, checkpoint_id=tmp_path / "a", checkpoint_options=options)
    assert not list(tmp_path.iterdir())
