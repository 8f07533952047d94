"""What a leader publishes beside the data: the manifest, and small files such as config.json."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from anyshard.engine.commit.root import Root
from anyshard.engine.commit.transaction import Transaction
from anyshard.engine.save.plan import SavePlan
from anyshard.engine.shards import SaveRequest
from anyshard.format.foreign import MODEL_INDEX
from anyshard.format.manifest import Blob, DataFile, Manifest


class _Facts(NamedTuple):
    """What a rank's request says of the whole checkpoint. Pipeline stages may each know a part."""

    single_file: str | None
    lossy: list[str]
    modules: dict[str, str]
    transformed: bool
    created: str = ""


def _join_facts(facts: list[_Facts]) -> _Facts:
    return _Facts(
        single_file=next((one.single_file for one in facts if one.single_file), None),
        lossy=sorted({choice for one in facts for choice in one.lossy}),
        modules={name: text for one in facts for name, text in one.modules.items()},
        transformed=any(one.transformed for one in facts),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )


@dataclass
class SaveMetadata:
    """What the ranks have agreed on before they write. Only leaders are sent the `extras`."""

    request: SaveRequest
    plan: SavePlan
    extras: dict[str, bytes]
    facts: _Facts
    has_weights: bool

    def file_names(self) -> list[str]:
        """The files that the checkpoint will have under a fixed name, without its token."""
        if not self.has_weights:
            return list(self.extras)
        return [*self.extras, self.facts.single_file or MODEL_INDEX]

    def build(
        self,
        transaction: Transaction,
        files: Mapping[str, DataFile],
        step: int,
        metrics: Mapping[str, float | None],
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
        manifest = Manifest(
            step=step,
            sequence=order.sequence,
            lineage=order.lineage,
            token=token,
            created=self.facts.created,
            world_size=plan.world_size,
            metrics=dict(metrics),
            layout=self.request.layout,
            weights=self.request.weights if self.has_weights else None,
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
        )
        return manifest, extras


def agree_on_metadata(root: Root, request: SaveRequest, plan: SavePlan) -> SaveMetadata:
    """Collective: send the leaders all ranks' small files, and join what the ranks know."""
    team, keys = root.team, {weight.key for file in plan.files for weight in file.weights}
    mine = dict(request.model_extras) if request.requires <= keys else {}
    mine.update(request.extras)
    extras = team.all_gather_unique(mine, mine.__getitem__, bytes, to=set(root.leaders))
    own = _Facts(
        single_file=request.single_file,
        lossy=sorted(request.lossy),
        modules=request.modules or {},
        transformed=request.transformed,
    )
    facts = team.all_reduce(own, _Facts, _join_facts, _Facts)
    return SaveMetadata(request, plan, extras, facts, has_weights=bool(keys))


def _weight_index(plan: SavePlan, token: str) -> bytes:
    """The index that `transformers` reads."""
    weights = [(weight, file) for file in plan.files for weight in file.weights]
    index = {
        "metadata": {"total_size": sum(weight.nbytes for weight, _ in weights)},
        "weight_map": dict(sorted((w.key, file.path(token)) for w, file in weights)),
    }
    return msgspec.json.format(msgspec.json.encode(index)) + b"\n"
