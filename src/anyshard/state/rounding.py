"""Finds the weights that their masters reproduce exactly, and so need not be stored."""

import numpy as np

from anyshard.engine.shards import LocalShard, SaveRequest, WriteItem
from anyshard.format.dtypes import DTYPES, Array, convert
from anyshard.format.names import MASTER
from anyshard.layout import Box
from anyshard.ranks.team import Team

_CHUNK = 1 << 21


def _on_host(local: LocalShard, box: Box) -> Array:
    array = np.empty(box.shape, DTYPES[local.dtype].raw)
    local.device.download(local.view(box), array)
    local.device.wait()
    return array


def _reproduces(master: LocalShard, weight: LocalShard) -> bool:
    for device in (master.device, weight.device):
        device.begin()
    compared = 0
    for ours in master.layout.boxes:
        for common in filter(None, (ours.intersect(theirs) for theirs in weight.layout.boxes)):
            compared += common.size
            for box in common.chunks(_CHUNK):
                rounded = convert(_on_host(master, box), master.dtype, weight.dtype)
                if not np.array_equal(rounded, _on_host(weight, box)):
                    return False
    return compared == sum(box.size for box in master.layout.boxes)


def omit_rounded_weights(team: Team, holdings: SaveRequest) -> None:
    """Collective. Each rank compares the part of the masters that it holds."""
    live = {spec.name: local for spec, local in holdings.items}
    verdicts = {
        name: _reproduces(live[f"{MASTER}/{name}"], local)
        for name, local in live.items()
        if f"{MASTER}/{name}" in live
    }
    same = team.all_gather_unique(
        [n for n, exact in verdicts.items() if exact], lambda _: None, None
    )
    other = team.all_gather_unique(
        [n for n, exact in verdicts.items() if not exact], lambda _: None, None
    )
    for i, (spec, local) in enumerate(holdings.items):
        if spec.name in same and spec.name not in other and spec.alias is None:
            rounded = spec._replace(key=None, alias=f"{MASTER}/{spec.name}", rounded=True)
            holdings.items[i] = WriteItem(rounded, local)
