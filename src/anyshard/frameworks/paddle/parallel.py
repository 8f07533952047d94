"""What Paddle's parallelisms do to layers and optimizers, and which of them are refused.

To support another, take it out of the tables of refusals, and name the attribute that it wraps in
`private.py`. If it divides an optimizer's state, record how in `unwrap`. If it cuts a tensor, give
that tensor's `Layout`, as `tensor_parallel_layout` does. A mesh's placements are in `tensors.py`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from anyshard.errors import StateMismatchError, some
from anyshard.frameworks.paddle import private
from anyshard.layout import Layout, Shape, Span

UNSUPPORTED_LAYERS = ("GroupShardedStage2", "GroupShardedStage3", "CUDAGraphedLayer")
UNSUPPORTED_OPTIMIZERS = {  # by class name: what an error calls it
    "DygraphShardingOptimizerV2": "fleet sharding with split_param",
    "GroupShardedOptimizerStage2": "group_sharded_parallel",
    "_OptimizerWrapper": "group_sharded_parallel",
    **{name: name for name in ("LBFGS", "LookAhead", "ModelAverage", "DistributedFusedLamb")},
}


class UnwrappedOptimizer(NamedTuple):
    """The plain optimizer inside any wrappers, and how those divide its state among the ranks.

    Attributes:
        label: The kind of sharding, for people.
        all_parameters: Those of all ranks, if each rank's optimizer has only its own.
        place_state: Given a field, a parameter and a whole tensor, shards the tensor over a mesh.
            None if state is placed as its parameter is.
    """

    internals: private.OptimizerInternals
    label: str
    all_parameters: list[Any] | None
    place_state: Callable[[str, Any, Any], Any] | None


def _unsupported(what: str) -> StateMismatchError:
    return StateMismatchError(
        f"the state of {what} cannot be saved or loaded. Use plain fleet sharding or "
        "shard_optimizer around one of paddle.optimizer's, or leave the optimizer out of the state"
    )


def unwrap(optimizer: Any) -> UnwrappedOptimizer:
    """Look through the wrappers, and apply any state that `set_state_dict` left for the next step.

    Raises:
        StateMismatchError: A wrapper is not supported, or that state does not fit the parameters.
    """
    label, all_parameters, place_state = "", None, None
    while True:
        kind = type(optimizer)
        if refused := private.first_base_in(kind, UNSUPPORTED_OPTIMIZERS):
            raise _unsupported(UNSUPPORTED_OPTIMIZERS[refused])
        wrapper = private.first_base_in(kind, private.OPTIMIZER_WRAPPERS)
        if wrapper is None:
            break
        if wrapper == "DygraphShardingOptimizer":
            label, all_parameters = "fleet sharding", private.all_parameters(optimizer)
            if optimizer.tensor_fusion or optimizer.comm_overlap:
                raise _unsupported("fleet sharding with tensor_fusion or comm_overlap")
        elif wrapper == "_ShardOptimizer":
            place_state = private.shard_function(optimizer)
            if optimizer.enable_tensor_fusion:
                raise _unsupported("shard_optimizer with tensor fusion")
        optimizer = getattr(optimizer, private.OPTIMIZER_WRAPPERS[wrapper])
    internals = private.OptimizerInternals(optimizer)
    if unmatched := internals.apply_pending_state():
        raise StateMismatchError(
            f"`set_state_dict` gave the optimizer {some(unmatched, 3)}, which belong to none "
            "of its parameters, and left some of these without state. Build the model so that "
            "it gets the same generated names, or start from a fresh optimizer"
        )
    return UnwrappedOptimizer(internals, label, all_parameters, place_state)


def tensor_parallel_layout(local: Shape, axis: int, group: Any, parts: int) -> Layout:
    """The layout of a fleet layer's tensor, whose `parts` fused parts are each cut evenly."""
    axis, size = axis % len(local), local[axis] // parts
    shape = (*local[:axis], local[axis] * group.nranks, *local[axis + 1 :])
    spans = [Span((i * group.nranks + group.rank) * size, size, i * size) for i in range(parts)]
    grid = [spans if dim == axis else [Span(0, n, 0)] for dim, n in enumerate(local)]
    return Layout.grid(shape, local, grid)


def pipeline_children(pipeline: Any) -> Iterator[tuple[str, Any]]:
    """A pipeline's layers on this rank, each named by its place in the whole model's list.

    Paddle numbers the layers of a virtual stage from that stage's own start.
    """
    shared = set(map(id, pipeline.shared_layers.values()))
    for name, child in private.children(pipeline).items():
        if type(child).__name__ != "PipelineLayerChunk":
            yield name, child
            continue
        for index, layer in private.children(child).items():
            if id(layer) not in shared:
                yield str(int(name) + int(index)), layer
