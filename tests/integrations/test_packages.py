"""A package that is missing or has changed is named, with the cure."""

import sys
from importlib import import_module

import pytest

from anyshard.integrations._packages import require_methods


@pytest.mark.parametrize(
    "name",
    [
        "transformers",
        "accelerate",
        "lightning",
        "megatron",
        "paddlenlp",
        "paddleformers",
        "torchtitan",
        "verl",
    ],
)
def test_a_missing_extra_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    for module in [m for m in sys.modules if m.startswith(f"anyshard.integrations.{name}")]:
        monkeypatch.delitem(sys.modules, module)
    with pytest.raises(ImportError, match=rf"pip install 'anyshard\[{name}\]'"):
        import_module(f"anyshard.integrations.{name}")


@pytest.mark.parametrize("methods", [{"_gone": []}, {"_save": ["model", "trial"]}])
def test_a_method_that_is_gone_or_changed_is_named(methods):
    class Trainer:
        def _save(self, model):
            pass

    require_methods(Trainer, {"_save": ["model"]}, tested="trainer==1.0")
    with pytest.raises(ImportError, match=rf"Trainer\.{next(iter(methods))}.*trainer==1\.0"):
        require_methods(Trainer, methods, tested="trainer==1.0")
