"""The `_metadata` of a saved state dict, which `load_state_dict` hands to each module's own code.

It has a small dict for each submodule, mostly with the version of the class that saved it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from anyshard.errors import CheckpointError
from anyshard.format import values
from anyshard.format.names import join, unescape
from anyshard.interop.pickles.unpickle import METADATA
from anyshard.interop.translate.weights import NamedWeights
from anyshard.interop.translate.wrappers import MODULE, unwrapped


def module_metadata(saved: Mapping[Any, Any], weights: NamedWeights) -> dict[str, str]:
    """Each submodule's, encoded, by its name without wrappers. A wrapper's own is dropped."""
    found = getattr(saved, METADATA, None)
    if not isinstance(found, dict):
        return {}
    renamed = {"": ""}
    for key in saved:
        name = weights.paths.get(key)
        if name is not None and (MODULE in name or MODULE in key):
            renamed.update(_aligned(unwrapped(key), unescape(name.rpartition("/")[2])))
    texts = {}
    for path, metadata in found.items():  # a wrapper comes before what it wraps
        above, below = unwrapped(f"{path}.").removesuffix("."), list[str]()
        while above not in renamed:
            above, _, child = above.rpartition(".")
            below.insert(0, child)
        name = join(weights.prefix, ".".join(filter(None, [renamed[above], *below])))
        with suppress(CheckpointError):  # it holds an object of an unknown class
            texts[name] = values.encode(metadata, name).decode()
    return texts


def _aligned(saved: str, live: str) -> Iterator[tuple[str, str]]:
    """The saved and the live path of each module above a tensor. Only wrappers differ in them."""
    old, new, at = saved.split(".")[:-1], live.split(".")[:-1], 0
    for index, segment in enumerate(old):
        extra = _wrappers(new[at:]) - _wrappers(old[index:])
        if extra >= 0:
            at += extra + 1
            if new[at - 1 : at] != [segment]:
                return
        yield ".".join(old[: index + 1]), ".".join(new[:at])


def _wrappers(segments: list[str]) -> int:
    return len(list(takewhile(MODULE.__eq__, segments)))
