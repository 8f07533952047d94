"""Work that goes on in the background, and its outcome."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from anyshard.errors import CheckpointError, log


class BackgroundTask(Future[str]):
    """A future that runs its work on a new thread, and knows whether anyone has seen its error."""

    def __init__(self, work: Callable[[], str]) -> None:
        super().__init__()
        self.error_seen = False
        self.set_running_or_notify_cancel()
        # Not a daemon and not a pool's thread: the interpreter must wait for the last save.
        self._thread = threading.Thread(target=self._run, args=(work,), name="anyshard-save")
        self._thread.daemon = False
        self._started = threading.Event()
        self._thread.start()
        self._started.set()

    def _run(self, work: Callable[[], str]) -> None:
        self._started.wait()  # or `start` would wait for the interpreter lock while `work` has it
        try:
            path = work()
        except BaseException as error:
            log.error("%s", error)  # the program may never ask
            traceback.clear_frames(error.__traceback__)
            self.set_exception(error)
        else:
            self.set_result(path)

    def result(self, timeout: float | None = None) -> str:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.error_seen = True
        return error

    def wait(self) -> BaseException | None:
        """Wait for the work and its callbacks. Returns the error without marking it as seen."""
        if threading.current_thread() is not self._thread:  # a callback may call us
            self._thread.join()
        elif not self.done():
            raise CheckpointError("`on_save` is part of a save, so it cannot save or wait for one")
        return super().exception()
