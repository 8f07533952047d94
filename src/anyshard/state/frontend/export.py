"""How a module's weights appear in the model files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from anyshard.engine.shards import MappedBox


@dataclass
class Export:
    """What a module's own library, such as transformers, needs to open the checkpoint's folder.

    Attributes:
        key: A member's name in the model files, given its path. None keeps it out of them.
        mapped: By path, the members that the library stores split, joined or rearranged, with the
            places of their boxes. These take the place of the member's `key`.
        tied: The ties that the library restores itself, from a path to the path that is stored.
            Other ties are written under both names. None stores every tie once.
        files: Files to put beside the model files, such as `config.json`.
        requires: `files` are written only if the model files have all these keys.
        single_file: The name of the one model file, for a library that reads no index.
        format_tag: The `format` that the library expects in a safetensors header.
    """

    key: Callable[[str], str | None] = lambda path: path
    mapped: Mapping[str, tuple[MappedBox, ...]] = field(default_factory=dict)
    tied: Mapping[str, str] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    requires: frozenset[str] = frozenset()
    single_file: str | None = None
    format_tag: str = "pt"
