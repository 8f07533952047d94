"""The methods of ColossalAI's `CheckpointIO` that name a file layout, which programs may call."""

import os
from typing import Any

from anyshard.integrations._packages import extra, require_methods

with extra("colossalai"):
    from colossalai.checkpoint_io import GeneralCheckpointIO  # type: ignore[import-untyped]

Path = str | os.PathLike[str]

require_methods(GeneralCheckpointIO, {"_sync_io": ()}, tested="colossalai 0.5.0")


class LayoutCalls(GeneralCheckpointIO):  # type: ignore[misc]
    """Sends each to the Booster's general call, which the subclass must override.

    The inherited ones know no plugin. They would save one rank's shard as the whole, and load
    weights without their masters.
    """

    def save_sharded_model(
        self,
        model: Any,
        checkpoint_path: Path,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        max_shard_size: int = 1024,
        use_safetensors: bool = False,
        use_async: bool = False,
    ) -> None:
        self.save_model(model, checkpoint_path, prefix=prefix, use_async=use_async)

    def save_unsharded_model(
        self,
        model: Any,
        checkpoint: Path,
        gather_dtensor: bool = True,
        use_safetensors: bool = False,
        use_async: bool = False,
    ) -> None:
        self.save_model(model, checkpoint, use_async=use_async)

    def save_sharded_optimizer(
        self, optimizer: Any, checkpoint: Path, *args: Any, **kwargs: Any
    ) -> None:
        self.save_optimizer(optimizer, checkpoint, True, *args, **kwargs)

    def save_unsharded_optimizer(
        self, optimizer: Any, checkpoint: Path, gather_dtensor: bool = True, use_async: bool = False
    ) -> None:
        self.save_optimizer(optimizer, checkpoint, use_async=use_async)

    def load_sharded_model(
        self, model: Any, checkpoint_index_file: Path, strict: bool = False, *_: Any, **__: Any
    ) -> None:
        self.load_model(model, checkpoint_index_file, strict)

    def load_unsharded_model(
        self, model: Any, checkpoint: Path, strict: bool = True, *_: Any, **__: Any
    ) -> None:
        self.load_model(model, checkpoint, strict)

    def load_sharded_optimizer(
        self, optimizer: Any, index_file_path: Path, *_: Any, **__: Any
    ) -> None:
        self.load_optimizer(optimizer, index_file_path)

    def load_unsharded_optimizer(
        self, optimizer: Any, checkpoint: Path, *_: Any, **__: Any
    ) -> None:
        self.load_optimizer(optimizer, checkpoint)
