"""torchtitan's checkpoint manager, with anyshard in the place of DCP.

torchtitan still decides when to save and what is in the state. We choose the step to resume from
and delete old steps ourselves, since it would delete before the new one is durable.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from anyshard.errors import (
    CheckpointError,
    CorruptCheckpointError,
    StateMismatchError,
    log,
    printable,
    some,
)
from anyshard.integrations._packages import extra, require_methods
from anyshard.run import step_folders
from anyshard.run.background import BackgroundTask
from anyshard.run.trainer_options import state_dict_options

with extra("torchtitan"):
    import torch
    import torch.distributed as dist
    import tyro
    from torchtitan.components.checkpointer import CheckpointManager as TitanManager

from anyshard.integrations import dcp

_IS_0_3 = hasattr(TitanManager, "dcp_load")
_SOURCE = ["checkpoint_id", "from_hf", "from_quantized"]
_SHARED = {
    "load": ["step"],
    "dcp_save": ["state_dict", "checkpoint_id", "async_mode", "enable_garbage_collection", "to_hf"],
    "_save": ["curr_step", "last_step"],
    "_save_last_step": ["curr_step"],
    "_should_save": ["curr_step", "last_step"],
    "_create_checkpoint_id": ["step", "folder"],
    "_flattened_model_states_sd": ["state_dict"],
    "_wait_for_saving": [],
    "_close": [],
}
_OF_0_3 = {"dcp_load": ["state_dict", *_SOURCE], "_find_load_step": ["folder"]}
_OF_0_4 = {"_load_checkpoint": ["states", *_SOURCE], "_find_load_step": ["folder", "max_step"]}
require_methods(TitanManager, _SHARED | (_OF_0_3 if _IS_0_3 else _OF_0_4), "torchtitan==0.4.0")

_CURES = (
    "Under torchtitan: if the data-parallel degree has changed, put 'dataloader' in "
    "`exclude_from_loading`. If this step has only the model, resume from an earlier `load_step`, "
    "or give it as `initial_load_path` with another `folder`"
)


class CheckpointManager(TitanManager):  # type: ignore[misc]
    """Saves torchtitan's `step-<n>` folders with anyshard, and resumes from those or from DCP's.

    Its `Config` has the fields of torchtitan's own, and `checkpoint_options`: a dict with any of
    `Checkpointer`'s `compress="lossless"`, `memory`, `timeout` and `on_save`.

    Example:
        >>> config.checkpointer = CheckpointManager.Config(interval=500, async_mode="async")
    """

    @dataclass(kw_only=True, slots=True)
    class Config(TitanManager.Config):  # type: ignore[misc]
        """torchtitan builds the class that declares the config."""

        checkpoint_options: Annotated[dict[str, Any] | None, tyro.conf.Suppress] = None

    def __init__(self, config: Config, **components: Any) -> None:
        self.save_future: Future[str] | None = None
        self._step = -1  # the one that is being loaded or saved
        self._resumable: int | None = None  # the last step loaded or saved that is no export
        self._damaged: set[int] = set()  # steps that the load passed over
        self._options: Any = config.checkpoint_options
        super().__init__(config, **components)
        state_dict_options(self._options, {"replicas": "all ranks must see one `folder`"})

    def load(self, step: int = -1) -> bool:
        """Collective: restore `step`, or the highest that is whole. False on a fresh run."""
        if not getattr(self, "enable", True):  # a field of 0.3
            return False
        self._wait_for_saving()
        steps = self._steps_to_try() if step == -1 else [step]
        for candidate in steps[:-1]:
            try:
                return self._load_step(candidate)
            except CorruptCheckpointError as error:
                self._damaged.add(candidate)
                _warn_on_rank_0("passed over step-%d: %s", candidate, error)
        return self._load_step(steps[-1])

    def _load_step(self, step: int) -> bool:
        """By its number, so that a rank which does not see it raises, and does not start afresh."""
        self._step = step
        loaded: bool = super().load(step)
        self._resumable = step
        return loaded

    def _steps_to_try(self) -> list[int]:
        """Collective: highest first. -1 has torchtitan start afresh, or from `initial_load_*`."""
        found = [f for f in step_folders.agree_on_folders(self.folder) if f.kind != "unfinished"]
        steps = [folder.step for folder in found if folder.kind in ("checkpoint", "damaged")]
        if found and not steps:
            raise CheckpointError(
                f"{printable(self.folder)} holds {some(f.name for f in found)}, but no checkpoint "
                "to resume from. To start afresh, choose another folder or move those away. To "
                "start from one of them, also give it as `initial_load_path`"
            )
        if not steps:
            return [-1]
        if later := [folder.name for folder in found if folder.step > steps[0]]:
            _warn_on_rank_0("passed over %s, from which a run cannot resume", some(later))
        # Step 0 has only the model, so it would not undo a load that failed halfway.
        return [step for step in steps if step > 0] or [0]

    def _find_load_step(self, *args: Any, **kwargs: Any) -> int:
        return self._step

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf:  # the model's adapter chooses the reader, which may dequantize
            super()._load_checkpoint(
                states, checkpoint_id, from_hf=True, from_quantized=from_quantized
            )
        else:
            self._load_flat(self._flattened_model_states_sd(states), checkpoint_id)

    def dcp_load(
        self, state_dict: dict[str, Any], checkpoint_id: str, from_hf: bool, from_quantized: bool
    ) -> None:
        """What 0.3 calls in the place of `_load_checkpoint`."""
        if from_hf:
            super().dcp_load(state_dict, checkpoint_id, from_hf, from_quantized)
        else:
            self._load_flat(state_dict, checkpoint_id)

    def _load_flat(self, state: dict[str, Any], path: str) -> None:
        """`state` has the model's tensors at its top, beside the other objects."""
        try:
            dcp.load(state, checkpoint_id=path)
        except StateMismatchError as error:
            # `anyshard convert` and a `Checkpointer` put the model under a key of its own.
            objects = {key: state.pop(key) for key in self.states if key in state}
            try:
                dcp.load({"model": state, **objects}, checkpoint_id=path)
            except StateMismatchError:
                raise StateMismatchError(f"{error}. {_CURES}") from None
        self.states["model"].load_state_dict(state)

    @torch.no_grad()
    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        self._wait_for_saving()
        self._step = curr_step
        self._damaged.discard(curr_step)
        if not (last_step and self.last_save_model_only):
            self._resumable = curr_step
        if last_step:
            self._save_last_step(curr_step)  # converts the state, and calls `dcp_save`
        else:
            path = self._create_checkpoint_id(curr_step)
            self.dcp_save(self._flattened_model_states_sd(), path, self.async_mode)
        return True

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: str,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> None:
        """Collective: save and then prune, in the background unless the mode is "disabled"."""
        where = {"checkpoint_id": checkpoint_id, "checkpoint_options": self._options}
        if to_hf:
            state = {"model": self.sd_adapter.to_hf(state_dict)}
            dcp.save(state, assets=self._export_assets(), **where)
            self._prune()
        elif async_mode == "disabled":
            dcp.save(state_dict, **where)
            self._prune()
        else:
            saving = dcp.async_save(state_dict, **where)
            self.save_future = BackgroundTask(partial(self._prune_after, saving, checkpoint_id))

    def _export_assets(self) -> dict[str, bytes]:
        folder = self.sd_adapter.hf_assets_path
        if not folder or dist.get_rank() != 0:
            return {}
        return step_folders.export_assets(folder, str(self.export_dtype).removeprefix("torch."))

    def _prune_after(self, saving: Any, path: str) -> str:
        saving.result()
        self._prune()
        return path

    def _prune(self) -> None:
        if dist.get_rank() == 0:
            step_folders.prune(
                self.folder,
                saved=self._step,
                keep=self.keep_latest_k,
                damaged=self._damaged,
                is_exempt=self._is_exempt,
            )

    def _is_exempt(self, step: int) -> bool:
        exempt = getattr(self, "purge_exempt", None)  # a field of 0.4
        return step == self._resumable or (exempt is not None and exempt(step))

    def _wait_for_saving(self) -> None:
        """Raise the last save's error, once."""
        future, self.save_future = self.save_future, None
        if future is not None:
            future.result()

    def _close(self) -> None:
        try:
            self._wait_for_saving()  # 0.3 does not
        finally:
            super()._close()


def _warn_on_rank_0(text: str, *values: object) -> None:
    if dist.get_rank() == 0:
        log.warning(text, *values)
