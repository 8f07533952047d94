"""The manifest, `anyshard.json`: what a checkpoint holds. Writing it commits the checkpoint."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Annotated, Literal, TypeVar

import msgspec

from anyshard.errors import CheckpointError, printable
from anyshard.format import schema
from anyshard.format.dtypes import DTYPES, VALUE, convertible
from anyshard.format.lineage import Lineage
from anyshard.format.schema import Count, Digest, Dims, check_size, damaged, digest, plausible
from anyshard.layout import Box, Shape
from anyshard.layout.strided import StridedBox

MANIFEST = "anyshard.json"
VERSION = 3  # the newest. A checkpoint gets the oldest that can describe it.

# The values of `Manifest.model_files`.
EXPORTED = "exported"  # from a live model, so the entries are its tensors
COPIED = "copied"  # from a Hugging Face folder, so a load must still convert them for the model

# Every version starts like this, so that any release can tell a newer file from a damaged one.
_ENVELOPE = re.compile(rb'\{"format":"anyshard","version":(\d{1,9}),"checksum":"([0-9a-f]{16})",')
_BLANK = b"0" * 16

Token = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]
Role = Literal["parameter", "buffer", "state"]
S = TypeVar("S", bound="Summary")


class Blob(msgspec.Struct, frozen=True, gc=False):
    """Bytes that are checked as a whole."""

    size: Count
    checksum: Digest

    @staticmethod
    def of(data: bytes) -> "Blob":
        return Blob(len(data), digest(data))


class DataFile(msgspec.Struct, frozen=True, gc=False):
    """A model file or a state file, with the checksums of its header and its sidecar."""

    path: str
    size: Count
    header: Blob
    sidecar: Blob

    @property
    def sidecar_path(self) -> str:
        return sidecar_path(self.path)


class CutShard(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One shard of a cut: its box, and its file as an index into `Manifest.files`."""

    file: Count
    offset: Dims
    shape: Dims


class MappedShard(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One shard of a mapped entry: a box of it that is a strided view of a model file's tensor."""

    file: Count
    key: str
    key_shape: Dims  # of the tensor in the file
    offset: Dims
    shape: Dims
    start: Count
    strides: Dims

    @staticmethod
    def of(file: int, key: str, key_shape: Shape, place: StridedBox) -> "MappedShard":
        return MappedShard(file, key, key_shape, *place.box, place.start, place.strides)

    @property
    def place(self) -> StridedBox:
        return StridedBox(Box(self.offset, self.shape), self.start, self.strides)


class ManifestEntry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A tensor or a value, and how it is stored: cut, mapped, per rank, as a tie, or rounded."""

    dtype: str
    shape: Dims
    role: Role = "state"
    origin: str = ""  # what to build when the live state has nothing to load into
    cut: Count | None = None  # index into `cuts`
    key: str | None = None  # its name in a model file
    ranks: Count | None = None  # index into `rank_sets`: these ranks each stored their own copy
    alias: str | None = None  # tied to the tensor of that name, and not stored again
    rounded: str | None = None  # not stored: it is the tensor of that name, cast to `dtype`
    mapped: list[MappedShard] | None = None  # in place of `cut` and `key`; needs version 2


class Best(msgspec.Struct, frozen=True, gc=False):
    """The metric that a run ranks its checkpoints by, and whether lower or higher is better."""

    metric: str
    mode: Literal["min", "max"]


class Summary(msgspec.Struct, kw_only=True):
    """The part of a manifest that listing and pruning need."""

    step: Count
    sequence: Count
    lineage: Lineage | None = None
    token: Token
    created: str
    world_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
    metrics: dict[str, float | None] = {}
    best: Best | None = None
    layout: str = ""
    weights: str | None = None
    weights_only: bool = False  # it was shrunk, so no run can resume from it; needs version 3
    lossy: list[str] = []
    frozen: str | None = None  # a hash of everything in the files of frozen weights
    damaged: list[Token] = []  # saves in the same root that a restore found damaged
    files: list[DataFile]  # first one state file a rank, in rank order, unless `weights_only`
    extras: dict[str, Blob] = {}
    copies: dict[str, Count] = {}  # second names of data files, for readers that need a fixed one

    @property
    def fixed_names(self) -> list[str]:
        """The files whose names stay the same from save to save."""
        return [*self.extras, *self.copies]

    def sizes(self) -> dict[str, int]:
        """The files that a load may need."""
        return file_sizes(self.files)

    @property
    def nbytes(self) -> int:
        copies = (self.files[number].size for number in self.copies.values())
        return sum([*self.sizes().values(), *copies, *(blob.size for blob in self.extras.values())])


class Manifest(Summary, kw_only=True):
    """The whole manifest.

    A cut is one way of dividing a tensor into stored shards. Tensors that are divided alike share
    a cut, which keeps the manifest small.
    """

    cuts: list[list[CutShard]]
    rank_sets: list[list[Count]]
    tensors: dict[str, ManifestEntry]
    # The `_metadata` of modules that have other than version 1, as encoded values. None if the
    # writer stored modules as they are in memory, without calling their saving code.
    modules: dict[str, str] | None = None
    transformed: bool = False  # some entries do not hold the live values as they are; version 2
    model_files: str | None = None  # EXPORTED or COPIED, if the model files are in a library's form
    by_fqn: bool = False  # saved by DCP's rules: the state is the union of the ranks' keys


def file_sizes(files: Sequence[DataFile]) -> dict[str, int]:
    """The sizes of the files and then of their sidecars, by path."""
    return {f.path: f.size for f in files} | {f.sidecar_path: f.sidecar.size for f in files}


def sidecar_path(path: str) -> str:
    return f"state/{path.rpartition('/')[2].removesuffix('.safetensors')}.sums.json"


def seal(body: bytes, version: int = 1) -> bytes:
    """Put a JSON object's members in the envelope."""
    head = b'{"format":"anyshard","version":%d,"checksum":"' % version
    tail = b'",' + body[1:] + b"\n"
    return head + digest(head + _BLANK + tail).encode() + tail


def encode_manifest(manifest: Manifest) -> bytes:
    return seal(msgspec.json.encode(manifest), _oldest_version(manifest))


def _oldest_version(manifest: Manifest) -> int:
    if manifest.weights_only:  # an older release would count it among those that it must keep
        return 3
    any_mapped = any(entry.mapped for entry in manifest.tensors.values())
    return 2 if any_mapped or manifest.transformed else 1


def _unseal(data: bytes, kind: type[S], path: str) -> S:
    check_size(len(data), path)
    found = _ENVELOPE.match(data)
    if found is None:
        raise damaged(path, "it does not start as a manifest does")
    version = int(found[1])
    known = 1 <= version <= VERSION
    newer = f"has format version {version}, and this anyshard reads version {VERSION} or older"
    if digest(data[: found.start(2)] + _BLANK + data[found.end(2) :]) != found[2].decode():
        also = "" if known else f"; it {newer}"
        raise damaged(path, f"it fails its checksum{also}")
    if not known:
        raise CheckpointError(f"{printable(path)} {newer}. Upgrade anyshard")
    summary = schema.parse(data, kind, path)
    paths = [file.path for file in summary.files]
    for name in (*paths, *summary.fixed_names):
        if not schema.is_inside(name):
            raise damaged(path, f"it names a file outside its folder: {name}")
    lacks_ranks = len(paths) < summary.world_size and not summary.weights_only
    if lacks_ranks or len(summary.sizes()) != 2 * len(paths):
        raise damaged(path, "it lacks a rank's file, or lists a file twice")
    if any(index >= len(paths) for index in summary.copies.values()):
        raise damaged(path, "it names a copy of a file that is not listed")
    for file in summary.files:
        check_size(max(file.header.size, file.sidecar.size), path)
    return summary


def decode_summary(data: bytes, path: str) -> Summary:
    return _unseal(data, Summary, path)


def decode_manifest(data: bytes, path: str) -> Manifest:
    manifest = _unseal(data, Manifest, path)
    if any(shard.file >= len(manifest.files) for cut in manifest.cuts for shard in cut):
        raise damaged(path, "a piece lies in a file that is not listed")
    with_files = min(manifest.world_size, len(manifest.files))
    if any(not ranks or max(ranks) >= with_files for ranks in manifest.rank_sets):
        raise damaged(path, "it lists a rank that did not take part")
    check_entries(manifest, manifest.tensors, path)
    return manifest


def check_entries(manifest: Manifest, entries: dict[str, ManifestEntry], path: str) -> None:
    mapped: dict[tuple[int, str], list[MappedShard]] = defaultdict(list)
    for name, entry in entries.items():
        if not (entry.dtype in DTYPES and plausible(entry.shape) and _is_stored(entry, manifest)):
            raise damaged(path, f"its entry for {name} is impossible")
        for shard in entry.mapped or ():
            mapped[shard.file, shard.key].append(shard)
    for (_, key), shards in mapped.items():
        if len(shards) > 1 and not _fit_together(shards):
            raise damaged(path, f"the shards that it maps into {key} collide")


def _is_stored(entry: ManifestEntry, manifest: Manifest) -> bool:
    """Whether all that an entry refers to exists, and can stand for it."""
    if entry.mapped and not _is_mapping(entry.mapped, entry, manifest):
        return False
    if entry.alias is not None:
        target = manifest.tensors.get(entry.alias)
        return target is not None and target.alias is None
    if entry.rounded is not None:
        target = manifest.tensors.get(entry.rounded)
        return (
            target is not None
            and (target.shape, target.alias, target.rounded) == (entry.shape, None, None)
            and target.ranks is None
            and target.mapped is None
            and entry.ranks is None
            and all(dtype in DTYPES and "float" in dtype for dtype in (target.dtype, entry.dtype))
            and convertible(target.dtype, entry.dtype)
        )
    return (
        (entry.cut is not None or entry.ranks is not None or bool(entry.mapped))
        and (entry.cut is None or entry.cut < len(manifest.cuts))
        and (entry.ranks is None or entry.ranks < len(manifest.rank_sets))
    )


def _is_mapping(shards: list[MappedShard], entry: ManifestEntry, manifest: Manifest) -> bool:
    """Whether the shards add up to the entry. Whether they overlap in it shows when it is read."""
    return (
        entry.dtype != VALUE
        and (entry.cut, entry.key, entry.alias, entry.rounded) == (None, None, None, None)
        and all(_is_inside(shard, entry, manifest) for shard in shards)
        and sum(prod(shard.shape) for shard in shards) == prod(entry.shape)
    )


def _is_inside(shard: MappedShard, entry: ManifestEntry, manifest: Manifest) -> bool:
    """Whether a mapped shard lies within its tensor, with no element of that used twice."""
    size, place = prod(shard.key_shape), shard.place
    return (
        shard.file < len(manifest.files)
        and 0 < size * DTYPES[entry.dtype].size <= manifest.files[shard.file].size
        and len(shard.offset) == len(shard.shape) == len(shard.strides) == len(entry.shape)
        and 0 not in shard.shape
        and max(shard.strides, default=0) <= size
        and place.is_ordered
        and place.stop <= size
    )


def _fit_together(shards: list[MappedShard]) -> bool:
    """Whether there is room for the shards of one tensor. Interleaved ones are only counted."""
    places = sorted((shard.place for shard in shards), key=lambda place: place.start)
    for first, second in pairwise(places):
        has_gaps = first.stop - first.start > first.box.size
        if second.start < (first.start + 1 if has_gaps else first.stop):
            return False
    shape, *others = {shard.key_shape for shard in shards}
    return not others and sum(place.box.size for place in places) <= prod(shape)
