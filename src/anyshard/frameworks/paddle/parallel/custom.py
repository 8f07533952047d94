"""Optimizers and wrappers that are not Paddle's own: what they hold, and whether that is saved."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import paddle

from anyshard.errors import StateMismatchError, printable, some
from anyshard.frameworks.paddle import private, tensors
from anyshard.frameworks.paddle.internals import OptimizerInternals
from anyshard.state.frontend.framework import per_class
from anyshard.state.frontend.objects import Stateful

_DEPTH = 3  # of the containers that an attribute is searched through


@per_class
def is_custom(kind: type) -> bool:
    """Whether an optimizer's class is neither one of `paddle.optimizer` nor a known wrapper."""
    module = str(kind.__module__)
    known = module.startswith("paddle.") and kind.__name__ in private.OPTIMIZER_WRAPPERS
    return not known and not module.startswith("paddle.optimizer.")


@per_class
def describes_itself(kind: type) -> bool:
    """Whether it has a `sharded_state_dict` other than AdamW's, which says nothing new."""
    method = getattr(kind, "sharded_state_dict", None)
    return method not in (None, paddle.optimizer.AdamW.sharded_state_dict) and is_custom(kind)


def _contents(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The value, or what is in it if it is a container."""
    if not isinstance(value, Mapping | list | tuple):
        yield value
    elif depth:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item, depth - 1)


def _is_optimizer(value: Any) -> bool:
    kind = type(value)
    known = private.first_base_in(kind, private.OPTIMIZER_WRAPPERS)
    return issubclass(kind, paddle.optimizer.Optimizer) or known is not None


def inner_optimizers(wrapper: Any) -> list[Any]:
    """The optimizers among an object's attributes."""
    found = filter(_is_optimizer, _contents(getattr(wrapper, "__dict__", {})))
    return list({id(inner): inner for inner in found if inner is not wrapper}.values())


def refusal(optimizer: Any, reason: str) -> StateMismatchError:
    return StateMismatchError(
        f"{printable(type(optimizer).__name__)} {reason}, so training could not resume from this "
        "state. Have it step the model's own parameters, with multi_precision for master weights, "
        "or describe what it steps with a sharded_state_dict"
    )


def check_wrapper(wrapper: Any, inner: list[Any]) -> None:
    """Raise unless the state of the one optimizer inside is all that a wrapper keeps by tensor."""
    if len(inner) > 1:
        raise StateMismatchError(
            f"{printable(type(wrapper).__name__)} holds {len(inner)} optimizers. Put each of them "
            "in the state, under a key of its own"
        )
    if isinstance(wrapper, paddle.optimizer.Optimizer):
        own, shared = OptimizerInternals(wrapper), OptimizerInternals(inner[0])
        if own.has_tables_apart_from(shared):
            raise refusal(wrapper, "keeps state for each parameter besides that of its optimizer")


def check_for_copies(link: Any, stepped: list[Any], named: Container[object]) -> None:
    """Raise if a custom class has copies of the model's parameters, which would undo a load.

    `named` has the `id` of each tensor of the modules in the state.
    """
    given = [p for p in _contents(vars(link).get("_parameter_list")) if id(p) in named]
    if given and not any(id(tensor) in named for tensor in stepped):
        raise refusal(link, "has its optimizer step other tensors than the model's parameters")
    narrow = [t for t in stepped if t.dtype in tensors.HALF and private.is_plain(t)]
    if not narrow:
        return
    saved = set(map(id, _contents([link.state_dict(), stepped], _DEPTH + 1)))
    for attribute, value in vars(link).items():
        held = (t for t in _contents(value) if isinstance(t, paddle.Tensor) and id(t) not in saved)
        held = (tensor for tensor in held if id(tensor) not in named)
        if any(_is_master_of_one(tensor, narrow) for tensor in held):
            raise refusal(
                link, f"keeps master weights in `{attribute}`, which its state_dict lacks"
            )


def _is_master_of_one(tensor: Any, narrow: list[Any]) -> bool:
    """Whether it is a wider tensor that rounds to one of these, and not merely as zeros do."""
    if tensor.dtype != paddle.float32 or not private.has_memory(tensor):
        return False
    alike = [other for other in narrow if other.shape == tensor.shape]
    if not alike or not tensor.any():
        return False
    return any(
        bool((tensor.astype(other.dtype).astype("float32") == other.astype("float32")).all())
        for other in alike
    )


def check_for_strays(
    links: list[Any], internals: OptimizerInternals, known: Callable[[], list[Any]]
) -> None:
    """Raise if the optimizer has state for tensors besides the `known` ones, which a save drops.

    One of Paddle's own may keep that of a parameter that was taken from it, so it is refused only
    if all of its state is such.
    """
    if not links and (
        not internals.has_state or internals.has_state_for_any(internals.parameters())
    ):
        return
    if strays := internals.keys_of_none_of(known()):
        if links or not internals.has_state_for_any(known()):
            culprit = links[0] if links else internals.optimizer
            raise refusal(culprit, f"steps {some(strays, 3)}, which are not among its parameters")


def extra_state(links: list[Any], internals: OptimizerInternals) -> Stateful | None:
    """What a custom `state_dict` has besides the state that Paddle keeps for each parameter."""
    inherited = (None, paddle.optimizer.Optimizer.state_dict)
    outer = next((c for c in links if getattr(type(c), "state_dict", None) not in inherited), None)
    if outer is None:
        return None

    def state_dict() -> dict[str, Any]:
        standard = paddle.optimizer.Optimizer.state_dict(internals.optimizer)
        return _without(outer.state_dict(), set(map(id, _contents(standard))), standard)

    def load_state_dict(extra: dict[str, Any]) -> None:
        outer.set_state_dict(_merged(outer.state_dict(), extra))
        internals.drop_pending_state()

    return Stateful(state_dict, load_state_dict)


def _without(state: Any, standard_ids: set[int], standard: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict less the standard one, which it may hold under a key or among its own keys."""
    extra = {}
    for key, value in state.items():
        if key in standard or (isinstance(value, paddle.Tensor) and id(value) in standard_ids):
            continue
        if not isinstance(value, dict):
            extra[key] = value
        elif inner := _without(value, standard_ids, standard):
            extra[key] = inner
    return extra


def _merged(live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    both = {k for k, v in saved.items() if isinstance(v, dict) and isinstance(live.get(k), dict)}
    return {**live, **{k: _merged(live[k], v) if k in both else v for k, v in saved.items()}}
