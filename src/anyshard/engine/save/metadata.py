"""What a leader publishes beside the data: the manifest, and small files such as config.json."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import xxhash

from anyshard.engine.commit.root import Root, new_token
from anyshard.engine.commit.transaction import Transaction
from anyshard.engine.save.plan import SavePlan
from anyshard.engine.shards import SaveRequest
from anyshard.format.foreign import MODEL_INDEX
from anyshard.format.manifest import Best, Blob, DataFile, Manifest


class _Facts(NamedTuple):
    """What a rank's request says of the whole checkpoint. Pipeline stages may each know a part."""

    single_file: str | None
    lossy: list[str]
    modules: dict[str, str]
    transformed: bool


def _join_facts(facts: list[_Facts]) -> _Facts:
    return _Facts(
        single_file=next((one.single_file for one in facts if one.single_file), None),
        lossy=sorted({choice for one in facts for choice in one.lossy}),
        modules={name: text for one in facts for name, text in one.modules.items()},
        transformed=any(one.transformed for one in facts),
    )


class _Offer(NamedTuple):
    """What a rank has, by digest, so that what many ranks have in common is sent only once."""

    extras: dict[str, str]  # by name
    facts: str
    kept: list[str] | None  # on a leader, what it has from the last save


class _Agreement(NamedTuple):
    """What rank 0 makes of the offers."""

    token: str
    created: str
    extras: dict[str, str]  # the digest of the lowest rank's file, by name
    facts: list[str]  # the distinct ones, in rank order
    senders: dict[str, int]  # by digest, of all that some leader lacks


def _agree(offers: list[_Offer]) -> _Agreement:
    extras: dict[str, str] = {}
    senders: dict[str, int] = {}
    for rank, offer in enumerate(offers):
        senders.setdefault(offer.facts, rank)
        for name, key in offer.extras.items():
            if name not in extras:
                extras[name] = key
                senders.setdefault(key, rank)
    kept = set.intersection(*(set(offer.kept) for offer in offers if offer.kept is not None))
    return _Agreement(
        token=new_token(),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        extras=extras,
        facts=list(dict.fromkeys(offer.facts for offer in offers)),
        senders={key: rank for key, rank in senders.items() if key not in kept},
    )


@dataclass
class SaveMetadata:
    """What the ranks have agreed on before they write. Only leaders have `extras` and `facts`."""

    request: SaveRequest
    plan: SavePlan
    extras: dict[str, bytes]
    facts: _Facts
    has_weights: bool
    token: str
    created: str

    def file_names(self) -> list[str]:
        """On a leader: the files that the checkpoint will have without its token in their names."""
        if not self.has_weights:
            return list(self.extras)
        return [*self.extras, self.facts.single_file or MODEL_INDEX]

    def build(
        self,
        transaction: Transaction,
        files: Mapping[str, DataFile],
        step: int,
        metrics: Mapping[str, float | None],
        best: Best | None,
        damaged: Collection[str],
        frozen_hash: str | None,
    ) -> tuple[Manifest, dict[str, bytes]]:
        """On a leader, once all `files` are written: the manifest, and the small files by name."""
        plan, token, single_file = self.plan, transaction.token, self.facts.single_file
        extras, copies = dict(self.extras), {}
        if self.has_weights and single_file:
            copies[single_file] = plan.world_size  # the first file after the ranks' state files
        elif self.has_weights:
            extras[MODEL_INDEX] = _weight_index(plan, token)
        order = transaction.order
        if order.shrinks is not None:
            metrics, best = order.shrinks.metrics, order.shrinks.best
        manifest = Manifest(
            step=step,
            sequence=order.sequence,
            lineage=order.lineage,
            token=token,
            created=self.created,
            world_size=plan.world_size,
            metrics=dict(metrics),
            best=best,
            layout=self.request.layout,
            weights=self.request.weights if self.has_weights else None,
            weights_only=self.request.weights_only or order.shrinks is not None,
            lossy=self.facts.lossy,
            frozen=frozen_hash,
            damaged=sorted({*damaged, *order.damaged}),
            files=[files[file.path(token)] for file in plan.files],
            extras={path: Blob.of(data) for path, data in extras.items()},
            copies=copies,
            cuts=plan.cuts,
            rank_sets=plan.rank_sets,
            tensors=plan.tensors,
            modules=None if self.request.modules is None else self.facts.modules,
            transformed=self.facts.transformed,
            model_files=self.request.model_files if self.has_weights else None,
            by_fqn=self.request.by_fqn,
        )
        return manifest, extras


def agree_on_metadata(root: Root, request: SaveRequest, plan: SavePlan) -> SaveMetadata:
    """Collective: name the save, and send the leaders all ranks' small files and facts.

    Leaders keep those for the next save. If nothing is new, this takes one round.
    """
    team, keys = root.team, {weight.key for file in plan.files for weight in file.weights}
    files = dict(request.model_extras) if request.requires <= keys else {}
    files.update(request.extras)
    own = _Facts(
        single_file=request.single_file,
        lossy=sorted(request.lossy),
        modules=request.modules or {},
        transformed=request.transformed,
    )
    mine: dict[str, bytes] = {}

    def offered(data: bytes) -> str:
        mine[key := xxhash.xxh3_128_hexdigest(data)] = data
        return key

    offer = _Offer(
        extras={name: offered(data) for name, data in files.items()},
        facts=offered(msgspec.msgpack.encode(own)),
        kept=list(root.kept) if root.is_leader else None,
    )
    agreed = team.all_reduce(offer, _Offer, _agree, _Agreement)
    contents = root.kept
    if agreed.senders:
        ours = {key: mine[key] for key, rank in agreed.senders.items() if rank == team.rank}
        contents = contents | team.all_gather_dicts(ours, bytes, to=set(root.leaders))
    extras, facts = {}, []
    if root.is_leader:
        root.kept = {key: contents[key] for key in (*agreed.extras.values(), *agreed.facts)}
        extras = {name: contents[key] for name, key in agreed.extras.items()}
        facts = [msgspec.msgpack.decode(contents[key], type=_Facts) for key in agreed.facts]
    return SaveMetadata(
        request,
        plan,
        extras,
        _join_facts(facts),
        has_weights=bool(keys),
        token=agreed.token,
        created=agreed.created,
    )


def _weight_index(plan: SavePlan, token: str) -> bytes:
    """The index that `transformers` reads."""
    weights = [(weight, file) for file in plan.files for weight in file.weights]
    index = {
        "metadata": {"total_size": sum(weight.nbytes for weight, _ in weights)},
        "weight_map": dict(sorted((w.key, file.path(token)) for w, file in weights)),
    }
    return msgspec.json.format(msgspec.json.encode(index)) + b"\n"
