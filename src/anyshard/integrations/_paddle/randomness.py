"""Resumes the random generators at the right moments of a Paddle Trainer's loop."""

from typing import Any

import numpy as np

from anyshard import RNG
from anyshard.integrations._generators import States, assign, states_of
from anyshard.run.introspect import global_generators


class Randomness:
    """The global generators, and the one that shuffled the current epoch.

    A resumed Trainer starts the epoch again and skips the batches that it has seen. In one process
    Paddle's sampler shuffles with NumPy's global generator, so that must first be as it was when
    the epoch began. All generators get their saved states only once the skipping is over.

    Attributes:
        streaming: The data has no length, so a resumed Trainer starts at the first epoch again.
    """

    def __init__(self) -> None:
        self.streaming = False
        self._shuffler = np.random.RandomState()
        self._pending: States = {}
        self._mid_epoch = self._has_begun = False

    def state(self) -> dict[str, Any]:
        return {"rng": RNG(), "shuffler": self._shuffler}

    def loaded(self, mid_epoch: bool) -> None:
        """`state` has been loaded. Keep it from whatever draws numbers before training goes on."""
        self._pending, self._mid_epoch = states_of(global_generators()), mid_epoch

    def begin_epoch(self) -> None:
        if self.streaming and self._has_begun:
            return
        if self._mid_epoch:
            np.random.set_state(self._shuffler.get_state())
        else:
            self.resume()
            self._shuffler.set_state(np.random.get_state())
        self._mid_epoch, self._has_begun = False, True

    def resume(self) -> None:
        """Give the generators their saved states, unless that has been done."""
        assign(global_generators(), self._pending)
        self._pending = {}
