"""Which entries of a checkpoint are its weights, and the manifest of those alone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from anyshard.format.manifest import CutShard, DataFile, Manifest, ManifestEntry, Summary
from anyshard.format.names import GROUP, MASTER, lineage, top
from anyshard.format.records import record_kind
from anyshard.layout import Shape

Entries = dict[str, ManifestEntry]

STATE_IS_GONE = (
    "its folder `state` is gone, and with it the checksums of the weights. Put that back, or keep "
    "the weights alone with `anyshard shrink`, which checks them"
)


def lacks_state(summary: Summary, absent: Collection[str]) -> bool:
    """Whether a checkpoint has model files, and `absent` is just all that lay in `state/`."""
    if not absent:
        return False
    paths = summary.sizes()
    return len(absent) < len(paths) and {*absent} == {p for p in paths if p.startswith("state/")}


def weight_entries(manifest: Manifest) -> Entries:
    """What a shrunk checkpoint keeps: all modules, the `weights`, and other weights beside them.

    Also whatever those are stored as. That is a master, if the weight itself was omitted.
    """
    entries = manifest.tensors
    members = [name for name, e in entries.items() if e.role != "state" and top(name) != MASTER]
    owners = {manifest.weights, *(name.rpartition("/")[0] or name for name in members)}
    names = {name for name in entries if not owners.isdisjoint(lineage(name))}
    copies = _copies_of_weights(entries, names)
    others = copies | _weights_without_module(entries) if names else set()
    names.update(name for name in entries if not others.isdisjoint(lineage(name)))
    names.update([alias for name in names if (alias := entries[name].alias)])
    names.update([master for name in names if (master := entries[name].rounded)])
    return {name: entry for name, entry in entries.items() if name in names}


def optimizers_in(names: Iterable[str]) -> set[str]:
    return {found.owner for name in names if (found := record_kind(name)) and found.kind == GROUP}


def _copies_of_weights(entries: Entries, weights: set[str]) -> set[str]:
    """The other top-level keys with at most one tensor for each of a model's, of its shape.

    Such is a moving average that is a dict or an object. No later checkpoint can stand in for it.
    """
    others = {MASTER, *map(top, optimizers_in(entries))}
    models: dict[str, Counter[Shape]] = defaultdict(Counter)
    rest: dict[str, Counter[Shape]] = defaultdict(Counter)
    for name, entry in entries.items():
        if name in weights:
            models[top(name)][entry.shape] += 1
        elif entry.shape and top(name) not in others:
            rest[top(name)][entry.shape] += 1
    return {key for key, shapes in rest.items() if any(shapes <= m for m in models.values())}


def _weights_without_module(entries: Entries) -> set[str]:
    """Dicts that look like a module's state dict, and tensors that an optimizer has state for."""
    optimizers, found = optimizers_in(entries), set()
    for name, entry in entries.items():
        parent = name.rpartition("/")[0]
        if optimizer := next((above for above in lineage(name) if above in optimizers), None):
            parameter = parent.removeprefix(f"{optimizer}/")
            if parameter != parent and parameter in entries:
                found.add(parameter)
        elif entry.shape and top(name) != MASTER and name.endswith(("/weight", ".weight")):
            found.add(parent or name)
    return found


def model_file_entries(manifest: Manifest) -> Entries:
    """What the model files alone can give. Of per-rank copies, that is the lowest rank's."""
    entries = manifest.tensors
    stored = {name for name, entry in entries.items() if entry.key is not None or entry.mapped}
    return {
        name: replace(entry, ranks=None)
        for name, entry in entries.items()
        if (entry.alias or name) in stored
    }


def files_of(manifest: Manifest, entries: Entries) -> list[int]:
    """The numbers of the files that the entries need, ascending.

    A per-rank copy is found by its file's number, so the files of all lower ranks are among them.
    """
    numbers = set(manifest.copies.values())
    for cut in {entry.cut for entry in entries.values() if entry.cut is not None}:
        numbers.update(shard.file for shard in manifest.cuts[cut])
    for ranks in {entry.ranks for entry in entries.values() if entry.ranks is not None}:
        numbers.update(range(max(manifest.rank_sets[ranks]) + 1))
    numbers.update(shard.file for entry in entries.values() for shard in entry.mapped or ())
    return sorted(numbers)


def shrunk_manifest(
    manifest: Manifest, entries: Entries, files: Mapping[int, DataFile]
) -> Manifest:
    """`files` has what takes the place of each of `files_of`, by its old number and in order."""
    number_of = {old: new for new, old in enumerate(files)}
    cut_of = _new_numbers(entry.cut for entry in entries.values())
    set_of = _new_numbers(entry.ranks for entry in entries.values())

    def renumbered(entry: ManifestEntry) -> ManifestEntry:
        return replace(
            entry,
            cut=None if entry.cut is None else cut_of[entry.cut],
            ranks=None if entry.ranks is None else set_of[entry.ranks],
            mapped=entry.mapped and [replace(s, file=number_of[s.file]) for s in entry.mapped],
        )

    return replace(
        manifest,
        weights_only=True,
        files=list(files.values()),
        copies={path: number_of[old] for path, old in manifest.copies.items()},
        cuts=[
            [CutShard(number_of[s.file], s.offset, s.shape) for s in manifest.cuts[old]]
            for old in cut_of
        ],
        rank_sets=[manifest.rank_sets[old] for old in set_of],
        tensors={name: renumbered(entry) for name, entry in entries.items()},
    )


def _new_numbers(used: Iterable[int | None]) -> dict[int, int]:
    """For the rows of a table that are still used: by its old number, each one's new number."""
    return {old: new for new, old in enumerate(sorted({n for n in used if n is not None}))}
