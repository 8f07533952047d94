"""A `StorageReader`, through which DCP's own `load` reads our checkpoints."""

import io
import os
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from anyshard.errors import CheckpointError, StateMismatchError, printable, some
from anyshard.frameworks.torch.tensors import torch_dtype
from anyshard.run.fqn_reader import FqnLeaves, FqnReader, TensorLeaf, ValueLeaf

_Item = TensorStorageMetadata | BytesStorageMetadata


class Reader(StorageReader):
    """Lets `torch.distributed.checkpoint.load` read an anyshard checkpoint, with no conversion.

    What was saved from live modules and optimizers loads into the dicts of `get_state_dict`,
    flattened or not. Each rank reads its own shards, a window at a time, and verifies them before
    they reach the state. Every rank must see all the files.

    Args:
        path: A checkpoint's folder or URL, or a run's root, which stands for its newest checkpoint.

    Example:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        state = {"model": model_state, "optimizer": optimizer_state}
        torch.distributed.checkpoint.load(state, storage_reader=dcp.Reader("runs/demo"))
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self._rank = 0

    @property
    def checkpoint_id(self) -> str | os.PathLike[str]:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(os.fspath(checkpoint_id))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path = checkpoint_id or self.path

    # Without `**kwargs`, or else DCP would answer an error by asking for one rank's index.
    def read_metadata(self) -> Metadata:
        self._opened = FqnReader(self.path)
        leaves = self._opened.leaves()
        meta = StorageMeta(checkpoint_id=self._opened.source.path)
        return Metadata(_Items(leaves), planner_data=leaves.paths, storage_meta=meta)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Only now is the rank known, and with it the shapes of its own copies."""
        self._rank = kwargs.get("rank") or 0
        if (leaves := self._opened.leaves(self._rank)) is not self._opened.leaves():
            metadata.state_dict_metadata, metadata.planner_data = _Items(leaves), leaves.paths

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._opened.identity)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Checks that the ranks have opened one checkpoint, and tells them how many they are."""
        if len(found := {plan.storage_data for plan in plans}) > 1:
            raise CheckpointError(
                f"the ranks found different checkpoints at {printable(self._opened.source.path)}: "
                f"{some(sorted(found))}. Give the path of one checkpoint, which all of them see"
            )
        return [replace(plan, storage_data=len(plans)) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        leaves = self._leaves_for(plan)
        tensors: list[tuple[ReadItem, TensorLeaf]] = []
        for item in plan.items:
            leaf = leaves.by_fqn[item.storage_index.fqn]
            if isinstance(leaf, ValueLeaf) or item.type == LoadItemType.BYTE_IO:
                self._load_value(leaves, leaf, item, planner)
            else:
                tensors.append((item, leaf))
        self._load_tensors(tensors, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _leaves_for(self, plan: LoadPlan) -> FqnLeaves:
        """A rank gets its own copies only if as many ranks load as saved."""
        own, lowest = self._opened.leaves(self._rank), self._opened.leaves()
        if plan.storage_data == self._opened.source.world_size:
            return own
        fqns = list(dict.fromkeys(item.storage_index.fqn for item in plan.items))
        copies = [fqn for fqn in fqns if own.by_fqn[fqn].rank is not None]
        unlike = [
            fqn
            for fqn in copies
            if fqn not in lowest.by_fqn or _item(own.by_fqn[fqn]) != _item(lowest.by_fqn[fqn])
        ]
        if unlike:
            raise StateMismatchError(
                f"{some(unlike)} differed between the {self._opened.source.world_size} ranks that "
                "saved, so it can only return to those. Load on as many ranks, or leave it out"
            )
        if copies and self._rank == 0:
            self._opened.warn_of_copies(copies)
        return lowest

    def _load_value(
        self, leaves: FqnLeaves, leaf: TensorLeaf | ValueLeaf, item: ReadItem, planner: LoadPlanner
    ) -> None:
        """A planner takes values only as pickles. These are made here, and come from no file."""
        live, fqn = getattr(planner, "state_dict", {}), item.dest_index.fqn
        if isinstance(leaf, TensorLeaf):
            leaf = ValueLeaf(leaf.name, leaf.rank, leaf)
        if leaf.is_default and fqn in live and not isinstance(live[fqn], BytesStorageMetadata):
            return
        pickled = io.BytesIO()
        torch.save(self._opened.read_value(leaves, leaf), pickled)
        pickled.seek(0)
        planner.load_bytes(item, pickled)

    def _load_tensors(
        self, wanted: list[tuple[ReadItem, TensorLeaf]], planner: LoadPlanner
    ) -> None:
        boxes = ((leaf, item.storage_offsets, item.lengths) for item, leaf in wanted)
        for number, windows in groupby(self._opened.read_boxes(boxes), lambda one: one.request):
            item, leaf = wanted[number]
            target = planner.resolve_tensor(item).detach()
            if target.shape != item.lengths:
                raise StateMismatchError(
                    f"the planner has a tensor of {tuple(target.shape)} for {tuple(item.lengths)} "
                    f"elements of {printable(item.storage_index.fqn)}"
                )
            for window in windows:
                data = torch.from_numpy(window.data).view(torch_dtype(leaf.dtype))
                target[window.box.slices()].copy_(data.view(window.box.shape))
            planner.commit_tensor(item, target)


class _Items(dict[str, Any]):
    """DCP's `state_dict_metadata`. It lists one form of the state, and answers for the others too.

    Were those listed, DCP would take the checkpoint for one of version 2.3, or load things twice.
    """

    def __init__(self, leaves: FqnLeaves) -> None:
        super().__init__((fqn, _item(leaves.by_fqn[fqn])) for fqn in leaves.paths)
        self._leaves = leaves

    def __contains__(self, fqn: object) -> bool:
        if fqn in self._leaves.by_fqn:
            return True
        self._leaves.explain_missing(str(fqn))
        return False

    def __missing__(self, fqn: str) -> _Item:
        return _item(self._leaves.by_fqn[fqn])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _item(leaf: TensorLeaf | ValueLeaf) -> _Item:
    """A tensor is one chunk, since any box of it can be read."""
    if isinstance(leaf, ValueLeaf):
        return BytesStorageMetadata()
    size = torch.Size(leaf.shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(torch_dtype(leaf.dtype)), size, [chunk])
