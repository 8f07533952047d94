"""Clear errors for a package that is missing, or whose private parts have moved."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


@contextmanager
def extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"anyshard.integrations.{name} needs {error.name}; install it with: "
            f"pip install 'anyshard[{name}]'",
            name=error.name,
        ) from error


def require_name(owner: Any, name: str, tested: str) -> Any:
    """Replacing a name that a module or a class no longer has would silently change nothing."""
    if not hasattr(owner, name):
        raise ImportError(
            f"anyshard relies on {owner.__name__}.{name}, which the installed version does not "
            f"have. Upgrade anyshard, or install the version it was tested with: {tested}"
        )
    return getattr(owner, name)


def require_methods(kind: type, methods: Mapping[str, Sequence[str]], tested: str) -> None:
    """An override that is no longer called would lose state without a word, so refuse to start."""
    for name, parameters in methods.items():
        method = getattr(kind, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != list(parameters):
            raise ImportError(
                f"anyshard relies on {kind.__module__}.{kind.__name__}.{name}"
                f"({', '.join(parameters)}), which the installed version does not have. "
                f"Upgrade anyshard, or install the version it was tested with: {tested}"
            )
