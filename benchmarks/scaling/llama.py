"""Llama's shapes with Adam under FSDP and tensor parallelism, and their census, without data."""

from typing import NamedTuple

from msgspec import msgpack

from anyshard.engine.save.census import Outline, build_census, group_locally
from anyshard.engine.shards import EntrySpec
from anyshard.layout import Layout
from support.counted_ranks import Place

PER_RANK = frozenset({"rng/torch"})


def _weights(width, hidden, layers):
    """Each weight's shape, and the dimension that tensor parallelism cuts."""
    layer = {
        "q": ((width, width), 0),
        "k": ((1024, width), 0),
        "v": ((1024, width), 0),
        "o": ((width, width), 1),
        "gate": ((hidden, width), 0),
        "up": ((hidden, width), 0),
        "down": ((width, hidden), 1),
        "input_norm": ((width,), None),
        "post_attention_norm": ((width,), None),
    }
    found = {f"model.layers.{i}.{k}.weight": v for i in range(layers) for k, v in layer.items()}
    found |= dict.fromkeys(["embed.weight", "head.weight"], ((128256, width), 0))
    return found | {"norm.weight": ((width,), None)}


LLAMA_70B = _weights(8192, 28672, layers=80)
LLAMA_8B = _weights(4096, 14336, layers=32)


def structure(weights, place):
    """A rank's write items without their data."""
    layouts = {form: place.layout(*form) for form in set(weights.values())}
    found = [(EntrySpec("rng/torch", "value", "own"), Layout.whole(()))]
    for name, form in weights.items():
        state, layout = f"optimizer/model/{name}", layouts[form]
        found += [
            (EntrySpec(f"model/{name}", "float32", "parameter", "torch", name), layout),
            (EntrySpec(f"{state}/exp_avg", "float32", "moment"), layout),
            (EntrySpec(f"{state}/exp_avg_sq", "float32", "moment"), layout),
            (EntrySpec(f"{state}/step", "float32", "state"), Layout.whole(())),
        ]
    return found


class CensusMessages(NamedTuple):
    """What every rank receives in a census."""

    outlines: bytes
    local_groups: dict
    hosts: list

    def census(self):
        outlines = msgpack.decode(self.outlines, type=list[Outline])
        return build_census(outlines, self.local_groups, self.hosts)


def census_messages(weights, world, tensor_parallel, per_host):
    forms = sorted(set(weights.values()), key=str)
    outlines, local_groups, known = [], {}, {}
    for rank in range(world):
        # Ranks whose boxes coincide alike have the same local groups, so only the boxes are new.
        place = Place(rank, world, tensor_parallel)
        boxes = [(form[0], place.layout(*form).boxes) for form in forms]
        pattern = tuple(boxes.index(one) for one in boxes)
        if pattern not in known:
            outline, theirs = group_locally(structure(weights, place))
            local_groups |= theirs
            key_of = {(group.shape, outline[key]): key for key, group in theirs.items()}
            known[pattern] = outline, [key_of[one] for one in boxes]
        first, keys = known[pattern]
        outlines.append(first | {key: one[1] for key, one in zip(keys, boxes, strict=True)})
    hosts = [rank - rank % per_host for rank in range(world)]
    return CensusMessages(msgpack.encode(outlines), local_groups, hosts)
