"""What Paddle's parallelisms do to layers and optimizers, and which of them are refused.

A parallelism that divides an optimizer's state gets a module here, with a function that gives its
`Sharding`. Enter that in `_SHARDINGS`, and the attribute that its wrapper keeps the optimizer in
in `private.py`. One that cuts tensors gives their `Layout`, as `hybrid.py` does. A mesh's
placements are in `tensors.py`. A class with a `sharded_state_dict` of its own needs none of that:
see `described_layers.py` and `described_optimizers.py`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError, StateMismatchError, refuse, some
from anyshard.frameworks.paddle import private, tensors
from anyshard.frameworks.paddle.internals import OptimizerInternals
from anyshard.frameworks.paddle.parallel import custom, fleet_sharding, group_sharded
from anyshard.frameworks.paddle.parallel.sharding import Sharding, whole_slots

UNSUPPORTED_LAYERS = ("CUDAGraphedLayer", "FullyShard")
UNSUPPORTED_OPTIMIZERS = ("LBFGS", "LookAhead", "ModelAverage", "DistributedFusedLamb")

# By the class name of the object that knows it.
_SHARDINGS: dict[str, Callable[[Any, OptimizerInternals], Sharding]] = {
    "DygraphShardingOptimizer": fleet_sharding.by_parameter,
    "DygraphShardingOptimizerV2": fleet_sharding.by_range,
    "GroupShardedOptimizerStage2": group_sharded.stage_2,
    "GroupShardedStage3": group_sharded.stage_3,
}

# For each optimizer that came bare: its `fingerprint` at the last search, and what that found.
_SEARCHED: WeakKeyDictionary[Any, tuple[object, "ref[Any] | None"]] = WeakKeyDictionary()


class UnwrappedOptimizer(NamedTuple):
    """The plain optimizer inside any wrappers, and how those divide its state among the ranks.

    Attributes:
        sharding: None if this rank keeps the state of all its parameters, shaped like them.
        place_state: Given a field, a parameter and a whole tensor, shards the tensor over a mesh.
            None if state is placed as its parameter is.
        custom: The wrappers, and the optimizer itself, that are not of Paddle's known classes.
    """

    internals: OptimizerInternals
    sharding: Sharding | None
    place_state: Callable[[str, Any, Any], Any] | None
    custom: list[Any]

    def stepped(self) -> list[Any]:
        """The tensors that this rank updates."""
        return self.sharding.stepped() if self.sharding else self.internals.parameters()


def local_of(tensor: Any, name: str) -> LocalShard:
    """This rank's shard of a tensor that may be a parameter under stage 3."""
    if isinstance(tensor, ShardedWeight):  # it may hold a copy, which a load would fill in vain
        raise refuse(
            name,
            "it is a ShardedWeight. Put the layer or the optimizer itself into the state, and "
            "anyshard calls its sharded_state_dict",
        )
    if group_sharded.is_sliced(tensor):
        return group_sharded.local_of(tensor, name)
    return tensors.local_of(tensor, name)


def _unsupported(what: str) -> StateMismatchError:
    return StateMismatchError(
        f"the state of {what} cannot be saved or loaded. Use fleet sharding, "
        "group_sharded_parallel or shard_optimizer around one of paddle.optimizer's, with "
        "anyshard.offload to offload it, or leave the optimizer out of the state"
    )


def unwrap(optimizer: Any) -> UnwrappedOptimizer:
    """Look through the wrappers, and apply any state that `set_state_dict` left for the next step.

    Raises:
        StateMismatchError: A wrapper is not supported, or that state does not fit the parameters.
    """
    place_state, chain = None, list(_chain(optimizer))
    for link in chain:
        if refused := private.first_base_in(type(link), UNSUPPORTED_OPTIMIZERS):
            raise _unsupported(refused)
        if "_ShardOptimizer" in private.base_names(type(link)):
            place_state = private.shard_function(link)
            if link.enable_tensor_fusion:
                raise _unsupported("shard_optimizer with tensor fusion")
    if private.fused_fully_shard():
        raise _unsupported("fully_shard with tensor fusion")
    unknown = [link for link in chain if custom.is_custom(type(link))]
    for link in unknown:
        if inner := custom.inner_optimizers(link):
            custom.check_wrapper(link, inner)
    if not isinstance(chain[-1], paddle.optimizer.Optimizer):
        raise _unsupported(f"{type(chain[-1]).__name__}, which holds none of Paddle's optimizers,")
    internals = OptimizerInternals(chain[-1])
    found = UnwrappedOptimizer(internals, sharding_of(optimizer), place_state, unknown)
    if found.sharding and found.sharding.unsupported:
        raise _unsupported(found.sharding.unsupported)
    if internals.has_pending_state and (
        unmatched := internals.apply_pending_state(found.stepped())
    ):
        raise StateMismatchError(
            f"`set_state_dict` gave the optimizer {some(unmatched, 3)}, which belong to none "
            "of its parameters, and left some of these without state. Build the model so that "
            "it gets the same generated names, or start from a fresh optimizer"
        )
    return found


def _chain(optimizer: Any) -> Iterator[Any]:
    """The wrappers from the outermost in, and last what is inside them."""
    seen = set()
    while id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        if wrapper := private.first_base_in(type(optimizer), private.OPTIMIZER_WRAPPERS):
            optimizer = vars(optimizer).get(private.OPTIMIZER_WRAPPERS[wrapper])
        elif custom.is_custom(type(optimizer)):
            optimizer = next(iter(custom.inner_optimizers(optimizer)), optimizer)


def sharding_of(optimizer: Any) -> Sharding | None:
    """How an optimizer's state is divided, whether or not it comes in the wrapper that does it."""
    *_, plain = chain = list(_chain(optimizer))
    internals = OptimizerInternals(plain)
    candidates = (group_sharded.stage_3_of(link) or link for link in chain)
    owner = next((c for c in candidates if private.first_base_in(type(c), _SHARDINGS)), None)
    if owner is None and dist.get_world_size() > 1:
        owner = _search_for_owner(internals)
    if owner is None:
        return None
    return _SHARDINGS[private.first_base_in(type(owner), _SHARDINGS) or ""](owner, internals)


def slots_of(optimizer: Any) -> Sharding:
    """Like `sharding_of`, but also for an optimizer whose state is not divided."""
    parameters = OptimizerInternals(optimizer).parameters()
    return sharding_of(optimizer) or Sharding("", [parameters], whole_slots(parameters))


def _search_for_owner(internals: OptimizerInternals) -> Any:
    """The wrapper that has taken a bare optimizer over, or None.

    Nothing leads there from the optimizer, so all live objects are searched. That is done once,
    and again only if the parameters have moved, as they do when a wrapper takes over.
    """
    plain, now = internals.optimizer, internals.fingerprint()
    then, known = _SEARCHED.get(plain, (None, None))
    if known is not None and known() is not None:
        return known()
    if known is None and then == now:
        return None
    for owner in private.live_instances(*private.sharding_classes()):
        *_, inner = _chain(private.optimizer_of(owner))
        if inner is plain:
            _SEARCHED[plain] = now, ref(owner)
            return owner
    _SEARCHED[plain] = now, None
    return None


def refuse_later_sharding(internals: OptimizerInternals) -> None:
    """After a load into an unsharded optimizer: make its next step fail if that state is lost.

    A wrapper that comes later may step other tensors, whose state Paddle would start afresh.
    """
    if dist.get_world_size() == 1:
        return
    loaded = {id(p): internals.state_key(p) for p in internals.parameters()}

    def check() -> None:
        if (sharding := sharding_of(internals.optimizer)) is None:
            return
        for identity, slot in sharding.slots.items():
            key = internals.state_key(slot.stepped)
            if slot.layout is not None or loaded.get(identity, key) != key:
                raise CheckpointError(
                    f"the optimizer was loaded before {sharding.label} took it over, which loses "
                    "its state. Wrap the model and the optimizer first, and then load"
                )

    internals.check_before_next_update(check)
