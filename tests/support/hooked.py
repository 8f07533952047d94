"""Modules with saving and loading code of their own, and random models made of them."""

import random
from types import MethodType

import torch
from torch import nn


class Fused(nn.Module):
    """One matrix in memory, and two in the state dict."""

    def __init__(self, width=6):
        super().__init__()
        self.both = nn.Parameter(torch.randn(2 * width, width) / 3)
        self.register_state_dict_post_hook(Fused.split)
        self.register_load_state_dict_pre_hook(Fused.join)

    def forward(self, x):
        gate, up = (x @ self.both.T).chunk(2, -1)
        return gate * up

    def split(self, state, prefix, _):
        state[prefix + "gate"], state[prefix + "up"] = state.pop(prefix + "both").chunk(2)

    def join(self, state, prefix, *_):
        state[prefix + "both"] = torch.cat([state.pop(prefix + "gate"), state.pop(prefix + "up")])


def transform(module, save, load):
    """Give a module hooks that call `save(state, prefix)` and `load(state, prefix)`."""
    if save is not None:
        module.register_state_dict_post_hook(lambda _, state, prefix, __: save(state, prefix))
    if load is not None:
        module.register_load_state_dict_pre_hook(lambda _, state, prefix, *__: load(state, prefix))
    return module


def move(old, new, change=lambda tensor: tensor):
    def edit(state, prefix):
        if prefix + old in state:
            state[prefix + new] = change(state.pop(prefix + old))

    return edit


def _swap(state, prefix):
    a, b = prefix + "a", prefix + "b"
    if a in state and b in state:
        state[a], state[b] = state[b], state[a]


def _cut(whole, parts, cut):
    def edit(state, prefix):
        if prefix + whole in state:
            pieces = cut(state.pop(prefix + whole))
            state.update(zip([prefix + part for part in parts], pieces, strict=True))

    return edit


def _glue(parts, whole, glue):
    def edit(state, prefix):
        if all(prefix + part in state for part in parts):
            state[prefix + whole] = glue([state.pop(prefix + part) for part in parts])

    return edit


def _nest(state, prefix):
    for key in [key for key in state if key.startswith(prefix)]:
        state[f"{prefix}inner.{key.removeprefix(prefix)}"] = state.pop(key)


def _unnest(state, prefix):
    moved = {k: state.pop(k) for k in list(state) if k.startswith(f"{prefix}inner.")}
    state.update({prefix + k.removeprefix(f"{prefix}inner."): v for k, v in moved.items()})


def _attribute(module, name):
    def save(state, prefix):
        state[prefix + name] = getattr(module, name)

    def load(state, prefix):
        if prefix + name in state:
            setattr(module, name, state.pop(prefix + name))

    return save, load


def _resize(module):
    def load(state, prefix):
        if prefix + "seen" in state:
            module.seen.resize_(state[prefix + "seen"].shape)

    return None, load


def _drop(module):
    def save(state, prefix):
        state.pop(prefix + "mean", None)

    return save, lambda state, prefix: state.setdefault(prefix + "mean", module.mean + 1)


def _blend(module):
    def load(state, prefix):
        if prefix + "mean" in state:
            state[prefix + "mean"] = (state[prefix + "mean"] + module.mean) / 2

    return None, load


def _scale_in_place(state, prefix):
    if prefix + "b" in state:
        state[prefix + "b"].mul_(2)


EDITS = {
    "rename": lambda _: (move("a", "w"), move("w", "a")),
    "transpose": lambda _: (move("a", "a", torch.t), move("a", "a", torch.t)),
    "flatten": lambda _: (move("b", "f", torch.flatten), move("f", "b", lambda t: t.view(4, 4))),
    "narrow": lambda _: (move("a", "a", torch.Tensor.half), None),
    "swap": lambda _: (_swap, _swap),
    "split": lambda _: (_cut("a", "uv", lambda t: t.chunk(2, 1)), _glue("uv", "a", torch.hstack)),
    "fuse": lambda _: (_glue("ab", "c", torch.stack), _cut("c", "ab", torch.unbind)),
    "nest": lambda _: (_nest, _unnest),
    "tensor": lambda module: _attribute(module, "scale"),
    "value": lambda module: _attribute(module, "notes"),
    "resize": _resize,
    "drop": _drop,
    "blend": _blend,
    "in place": lambda _: (None, _scale_in_place),
    "nothing": lambda _: (None, None),
}


class Layer(nn.Module):
    """Has state of each sort. `calls` lists the runs of its code."""

    def __init__(self, calls, resizes):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 4))
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("seen", torch.randn(int(torch.randint(5, ())) if resizes else 2))
        self.scale, self.notes = (
            torch.randn(3),
            {"list": [torch.randn(2), int(torch.randint(99, ()))]},
        )
        self.derived, self.extra, self.calls = None, int(torch.randint(99, ())), calls

    def derive(self):
        self.derived = sum(p.detach().sum() for p in self.parameters()) + self.mean


def _subclass(module, **methods):
    module.__class__ = type("Custom", (type(module),), methods)


def _override(module, name, around, on_instance):
    inner = getattr(type(module), name)
    if on_instance or name in vars(module):
        bound = getattr(module, name)
        setattr(module, name, MethodType(lambda self, *a, **k: around(bound, *a, **k), module))
    else:
        _subclass(module, **{name: lambda s, *a, **k: around(MethodType(inner, s), *a, **k)})


def _add_saving(module, edit, choose):
    def run(state, prefix):
        module.calls.append("save")
        edit(state, prefix)

    def whole(inner, **options):
        state = inner(**options)
        run(state, options.get("prefix", ""))
        return state

    def own(inner, state, prefix, keep_vars):
        inner(state, prefix, keep_vars)
        run(state, prefix)

    way = choose.randrange(4)
    if way == 0:
        transform(module, run, None)
    elif way == 1:
        module._register_state_dict_hook(lambda _, state, prefix, __: run(state, prefix))
    elif way == 2 or edit is _nest:
        _override(module, "state_dict", whole, choose.random() < 0.5)
    else:
        _override(module, "_save_to_state_dict", own, choose.random() < 0.5)


def _add_loading(module, edit, choose, is_root):
    def run(state, prefix):
        module.calls.append("load")
        edit(state, prefix)

    def own(inner, state, prefix, metadata, *rest):
        module.calls.append(metadata.get("version"))
        run(state, prefix)
        inner(state, prefix, metadata, *rest)

    def whole(inner, state, strict=True):
        run(state, "")
        return inner(state, strict=strict)

    way = choose.randrange(4 if is_root else 3)
    if way == 0:
        transform(module, None, run)
    elif way == 1:
        module._register_load_state_dict_pre_hook(lambda state, prefix, *_: run(state, prefix))
    elif way == 2:
        _override(module, "_load_from_state_dict", own, choose.random() < 0.5)
    else:
        _override(module, "load_state_dict", whole, choose.random() < 0.5)


def _random_layer(choose, calls, depth):
    kind = choose.choice(list(EDITS))
    module = Layer(calls, resizes=kind == "resize")
    module.b.requires_grad_(choose.random() < 0.7)
    for name in "xyz"[: choose.randrange(4 - depth) if depth < 3 else 0]:
        if choose.random() < 0.2:
            child = choose.choice([nn.BatchNorm1d(3), nn.Linear(2, 3)])
        else:
            child = _random_layer(choose, calls, depth + 1)
        module.add_module(name, nn.DataParallel(child) if choose.random() < 0.1 else child)
    save, load = EDITS[kind](module)
    if save is not None:
        _add_saving(module, save, choose)
    if load is not None:
        _add_loading(module, load, choose, is_root=depth == 0)
    if choose.random() < 0.3:
        module.register_load_state_dict_post_hook(
            lambda m, _: (calls.append("after"), m.derive())[1]
        )
    if choose.random() < 0.15:
        module.register_state_dict_pre_hook(lambda m, *_: m.mean.add_(1))
    if choose.random() < 0.2:
        _subclass(
            module,
            _version=3,
            get_extra_state=lambda self: {"extra": self.extra},
            set_extra_state=lambda self, state: vars(self).update(state),
        )
    return module


def random_model(design, seed):
    """`design` chooses the modules and their code, and `seed` their values."""
    torch.manual_seed(seed)
    choose = random.Random(design)
    model = _random_layer(choose, [], 0)
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    if len(layers) > 1 and choose.random() < 0.2:
        layers[-1].a = layers[0].a
    return model


def contents(model):
    """All of a model's state, read without running its code."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    found = {name: tensor.detach().clone() for name, tensor in named}
    for path, module in model.named_modules():
        for name in ("scale", "notes", "derived", "extra"):
            if name in vars(module):
                found[f"{path}:{name}"] = getattr(module, name)
    return found
