"""Finds the weights that their masters reproduce exactly, and so need not be stored."""

import numpy as np

from anyshard.engine.shards import LocalShard, SaveRequest, WriteItem
from anyshard.format.dtypes import DTYPES, Array, convert
from anyshard.format.names import master_name
from anyshard.layout import Box
from anyshard.ranks.team import Team
from anyshard.state.unique import all_gather_names, marked_by_any

_WINDOW = 1 << 21  # elements


def _on_host(local: LocalShard, box: Box) -> Array:
    array = np.empty(box.shape, DTYPES[local.dtype].raw)
    local.device.download(local.view(box), array)
    local.device.wait()
    return array


def reproduces(master: LocalShard, weight: LocalShard) -> bool:
    """Whether this rank's part of a master rounds to the weight."""
    for device in (master.device, weight.device):
        device.begin()
    compared = 0
    for ours in master.layout.boxes:
        for common in filter(None, (ours.intersect(theirs) for theirs in weight.layout.boxes)):
            compared += common.size
            for box in common.chunks(_WINDOW):
                rounded = convert(_on_host(master, box), master.dtype, weight.dtype)
                if not np.array_equal(rounded, _on_host(weight, box)):
                    return False
    return compared == sum(box.size for box in master.layout.boxes)


def omit_rounded_weights(team: Team, request: SaveRequest) -> None:
    """Collective: change the request so that such weights only refer to their masters.

    Each rank compares the part of the masters that it holds.
    """
    live = {spec.name: local for spec, local in request.items}
    weights = [name for name in live if master_name(name) in live]
    inexact = {name for name in weights if not reproduces(live[master_name(name)], live[name])}
    compared = all_gather_names(team, weights)
    exact = set(compared) - marked_by_any(team, compared, inexact)
    for i, (spec, local) in enumerate(request.items):
        if spec.name in exact and spec.alias is None:
            rounded = spec._replace(key=None, alias=master_name(spec.name), rounded=True)
            request.items[i] = WriteItem(rounded, local)
