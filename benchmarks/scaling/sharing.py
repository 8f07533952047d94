"""Computes once, for all stand-ins, what each real rank would compute alike.

A rank's census, plan and manifest each take time and memory in proportion to the ranks, which one
process cannot spend thousands of times over. None of these functions calls the store, the transport
or the file system, so no count depends on this. `planners.py` times them.
"""

import zlib
from collections import defaultdict
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from msgspec import msgpack

from anyshard.engine.read import native, opening
from anyshard.engine.save import census, gather, stage
from anyshard.engine.save.plan import PlannedShard, make_plan
from anyshard.format.manifest import Manifest
from anyshard.format.names import shard_key
from anyshard.layout import Box
from anyshard.ranks import routing, team

_SHORT_BYTES = 256


def install():
    team.msgpack = SimpleNamespace(encode=msgpack.encode, Decoder=msgpack.Decoder, decode=_decode)
    zlib.decompress = cache(zlib.decompress)  # the table of who sends to whom
    pack, unpack, nothing = routing._pack, routing._unpack, routing._pack({})
    routing._pack = lambda messages: pack(messages) if messages else nothing
    routing._unpack = lambda bundle: unpack(bundle) if len(bundle) > len(nothing) else {}
    routing.row_width = _once(routing.row_width, id)
    census._find_lacking = _once(census._find_lacking, id)
    census.build_census = _once(census.build_census, lambda outlines, *_: id(outlines))
    stage.make_plan = _plan_of_rank
    steps = gather.steps_backwards
    gather.steps_backwards = _once(
        lambda *args: list(steps(*args)), lambda files, _: tuple(id(f) for f in files if f.weights)
    )
    opening.decode_manifest = _once(opening.decode_manifest, lambda data, where: data)
    opening.check_shapes = _once(opening.check_shapes, lambda manifest, where: id(manifest))
    Manifest.sizes = _once(Manifest.sizes, id)
    source = native.NativeSource
    source._index = _once(source._index, lambda self, name, shards: id(shards))


def _once(function, key):
    """`function`, computed once for each `key` of its arguments."""
    known = {}

    def shared(*args):
        if (name := key(*args)) not in known:
            known[name] = function(*args), args  # so that no `id` in the key is used again
        return known[name][0]

    return shared


_decode_once = cache(msgpack.decode)


def _decode(data, type):
    """A round's result."""
    return (msgpack.decode if len(data) < _SHORT_BYTES else _decode_once)(data, type=type)


def _plan_of_rank(census, per_rank, rank, *options):
    """What `make_plan` gives. Ranks' plans differ only in the shards of their own state file."""
    common, shards = _all_plans(census, per_rank, *options)
    files = common.files.copy()
    files[rank] = replace(files[rank], shards=shards[rank])
    if rank in (0, census.world_size - 1):
        real = make_plan(census, per_rank, rank, *options)
        assert set(real.files[rank].shards) == set(shards[rank]), "the planner has changed"
    return replace(common, rank=rank, files=files)


def _plan_and_shards(census, per_rank, *options):
    plan, shards = make_plan(census, per_rank, -1, *options), defaultdict(list)
    for spec in (spec for group in census.groups for spec in group.specs):
        name, entry = spec.name, plan.tensors[spec.name]
        if entry.ranks is not None:
            for rank in plan.rank_sets[entry.ranks]:
                shards[rank].append(PlannedShard(name, name, spec.dtype, None, spec.moment))
        elif entry.key is None:
            for one in plan.cuts[entry.cut]:
                key, box = shard_key(name, one.offset), Box(one.offset, one.shape)
                shards[one.file].append(PlannedShard(key, name, spec.dtype, box, spec.moment))
    return plan, shards


_all_plans = _once(_plan_and_shards, lambda census, *rest: (id(census), *rest))
