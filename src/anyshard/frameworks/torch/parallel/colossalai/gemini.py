"""Gemini keeps parameters in flat *chunks*, of which each rank has one range."""

from typing import Any, NamedTuple

from torch import Tensor

MODEL = ("colossalai.zero.gemini.gemini_ddp", "GeminiDDP")


class ChunkedParameter(NamedTuple):
    """A parameter of `model`, whose values are those of `tensor` in `chunk`.

    With master weights these are the masters. The half-precision chunk cannot serve: it holds
    gradients after a backward pass, and is filled from the masters only when it is next used.
    """

    model: Any
    chunk: Any
    tensor: Tensor

    def shard(self) -> tuple[Tensor, int]:
        """This rank's elements, and the position of the first in the flattened parameter."""
        chunk, place = self.chunk, self.chunk.tensors_info[self.tensor]
        start, stop = place.offset, place.end
        if not chunk.keep_gathered:
            start, stop = max(start, chunk.shard_begin), min(stop, chunk.shard_end)
        if stop <= start:
            return chunk.payload[:0], 0
        base = 0 if chunk.is_gathered else chunk.shard_begin
        return chunk.payload[start - base : stop - base], start - place.offset


def chunked_parameters(model: Any) -> dict[int, ChunkedParameter]:
    """By the parameter's identity. Frozen parameters are in no chunk."""
    stepped = model.fp32_params if model.master_weights else model.fp16_params
    return {
        id(parameter): ChunkedParameter(model, model.chunk_manager.get_chunk(tensor), tensor)
        for parameter, tensor in zip(model.fp16_params, stepped, strict=True)
    }


def refresh(model: Any) -> None:
    """After a load, bring the chunks' other copies up to date."""
    manager = model.chunk_manager
    chunks = set(manager.tensor_chunk_map.values())
    for chunk in chunks:
        chunk.cpu_vis_flag = False  # a pinned copy on the host is out of date
    if manager.accessed_chunks:  # an evaluation has left them gathered
        model._post_forward()
    for chunk in chunks:
        if chunk.paired_chunk is not None and chunk.dtype == model.mixed_precision:
            chunk.payload.copy_(chunk.paired_chunk.payload)
            chunk.cpu_vis_flag = False
