"""NumPy's arrays, and NumPy's and Python's generators."""

import random
from typing import Any

import numpy as np

from anyshard.engine.shards import LocalShard
from anyshard.format.dtypes import BY_NUMPY, DTYPES
from anyshard.layout import Layout, Shape
from anyshard.state.frontend.framework import Category, Framework
from anyshard.state.frontend.objects import Generator


class NumPy(Framework):
    """The front end that needs no framework. Its tensors are always whole and in host memory."""

    name = "numpy"

    def category(self, kind: type) -> Category | None:
        if kind in (np.ndarray, np.memmap):
            return "tensor"
        generators = (np.random.Generator, np.random.RandomState, random.Random)
        return "generator" if issubclass(kind, generators) else None

    def is_dense(self, tensor: Any) -> bool:
        return tensor.dtype in BY_NUMPY  # arrays of strings or dates are plain values

    def local(self, tensor: Any, name: str) -> LocalShard:
        dtype = BY_NUMPY[tensor.dtype]
        raw = np.asarray(tensor).view(dtype.raw)
        return LocalShard(raw, dtype.name, Layout.whole(tensor.shape))

    def empty(self, dtype: str, shape: Shape, origin: str, like: Any = None) -> Any:
        return np.empty(shape, DTYPES[dtype].numpy)

    def generator(self, value: Any) -> Generator:
        if hasattr(value, "getstate"):  # Python's
            return Generator(value.getstate, value.setstate, value.seed)
        if hasattr(value, "get_state"):  # NumPy's legacy RandomState
            return Generator(lambda: value.get_state(legacy=False), value.set_state, value.seed)
        bits = value.bit_generator

        def assign(state: Any) -> None:
            bits.state = state

        return Generator(lambda: bits.state, assign, lambda seed: assign(type(bits)(seed).state))

    def generators(self) -> dict[str, Generator]:
        return {"python": self.generator(random), "numpy": self.generator(np.random)}


FRAMEWORK = NumPy()
