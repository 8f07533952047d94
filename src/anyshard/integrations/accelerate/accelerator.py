"""An `Accelerator` whose prepared loaders can be saved in the middle of an epoch."""

from typing import Any

from anyshard.integrations._packages import extra

with extra("accelerate"):
    import accelerate  # type: ignore[import-untyped]
    import torch
    from torch.utils.data import RandomSampler

    from anyshard.integrations._position import sampler_of
    from anyshard.integrations._prepared import make_resumable


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Replaces `accelerate.Accelerator`, so that everything it prepares can go into a state.

    It takes the same arguments. Its data loaders resume in the middle of an epoch.

    Example:
        >>> from anyshard.integrations.accelerate import Accelerator
        >>> model, optimizer, loader = Accelerator().prepare(model, optimizer, loader)
        >>> state = {"model": model, "optimizer": optimizer, "data": loader}
        >>> start = anyshard.Checkpointer("run").restore(state).step
    """

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        sampler = sampler_of(loader)
        if type(sampler) is RandomSampler and sampler.generator is None:
            # Accelerate does this only for several ranks, so one rank would shuffle another way.
            seed = int(torch.empty((), dtype=torch.int64).random_())
            sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        make_resumable(loader)
        return loader
