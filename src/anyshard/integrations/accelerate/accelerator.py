"""An `Accelerator` that saves with anyshard, and whose loaders resume in the middle of an epoch."""

from collections.abc import Mapping
from typing import Any

from anyshard.integrations._packages import extra, require_methods

with extra("accelerate"):
    import accelerate  # type: ignore[import-untyped]
    import torch
    from torch.utils.data import RandomSampler

    from anyshard.integrations._position import sampler_of
    from anyshard.integrations._prepared import make_resumable
    from anyshard.integrations._prepared_order import note_division
    from anyshard.integrations.accelerate.checkpoints import Checkpoints
    from anyshard.integrations.accelerate.state import rest_of_epoch

require_methods(
    accelerate.Accelerator,
    {
        "save_state": ["output_dir", "safe_serialization", "save_model_func_kwargs"],
        "load_state": ["input_dir", "load_kwargs", "load_model_func_kwargs"],
    },
    tested="accelerate==1.16.0",
)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Replaces `accelerate.Accelerator`: its checkpoints are atomic, and load under any layout.

    `save_state` and `load_state` use anyshard, and stock folders still load. Everything that it
    prepares can also go into a state, in which its loaders resume in the middle of an epoch.

    Args:
        checkpoint_options: For `save_state`: `Checkpointer`'s `overlap`, `compress`, `omit`,
            `memory`, `timeout`, `replicas`, `fast` and `on_save`; and `background`, to return
            before the folder is complete. It may also be set as an attribute.

    Example:
        >>> from anyshard.integrations.accelerate import Accelerator
        >>> accelerator = Accelerator(checkpoint_options={"background": True})
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        >>> accelerator.save_state("run/step_100")
    """

    checkpoint_options: Mapping[str, Any] | None = None
    _anyshard: Checkpoints | None = None
    _logged_step: int | None = None
    _finished_trackers: Any = None

    def __init__(
        self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if checkpoint_options is not None:
            self.checkpoint_options = checkpoint_options
        self._checkpoints()  # so that a wrong option shows now
        super().__init__(*args, **kwargs)

    def _checkpoints(self) -> Checkpoints:
        if self._anyshard is None or self._anyshard.given != self.checkpoint_options:
            self._end_saves()
            self._anyshard = Checkpoints(self.checkpoint_options)
        return self._anyshard

    def save_state(
        self, output_dir: Any = None, safe_serialization: bool = True, **save_model_func_kwargs: Any
    ) -> Any:
        """Save all that is prepared or registered, and return the folder, which may be a URL."""
        arguments = {"safe_serialization": safe_serialization, **save_model_func_kwargs}
        path = self._checkpoints().save(self, output_dir, **arguments)
        self._log_reports()
        return path

    def load_state(
        self, input_dir: Any = None, load_kwargs: Any = None, **load_model_func_kwargs: Any
    ) -> None:
        """Load a folder of `save_state`, ours or the stock one. By default, the newest."""
        self._checkpoints().load(self, input_dir, load_kwargs=load_kwargs, **load_model_func_kwargs)

    def wait_for_checkpoint(self) -> None:
        """Collective: block until the last save is durable at its path, or raise its error."""
        self._checkpoints().saver.flush()
        self._log_reports()

    def end_training(self) -> None:
        self._end_saves()
        self._finished_trackers = list(self.trackers)
        super().end_training()

    def _end_saves(self) -> None:
        if self._anyshard is not None:
            try:
                self._anyshard.saver.flush()
                self._log_reports()
            finally:
                self._anyshard.saver.close()

    def log(self, values: Any, step: int | None = None, log_kwargs: Any = None) -> None:
        super().log(values, step, log_kwargs)
        self._logged_step = step
        self._log_reports()

    def _log_reports(self) -> None:
        # At the program's latest step, since some trackers drop what is logged for an earlier one.
        if self._anyshard is not None:
            for report in self._anyshard.saver.take_reports():
                if self.trackers != self._finished_trackers:  # some raise after their `finish`
                    super().log(report.as_metrics(), self._logged_step)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        stock = super().skip_first_batches(dataloader, num_batches)
        return rest_of_epoch(dataloader, num_batches, stock, self._checkpoints().other_ranks)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        sampler = sampler_of(loader)
        if type(sampler) is RandomSampler and sampler.generator is None:
            # Accelerate does this only for several ranks, so one rank would shuffle another way.
            seed = int(torch.empty((), dtype=torch.int64).random_())
            sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        note_division(loader, data_loader, self)
        make_resumable(loader)
        return loader
