"""Wrappers that move no tensor, so that it is enough to look through them."""

from anyshard.frameworks.torch.parallel import KnownClass, Parallelism
from anyshard.state.frontend.framework import Category

_DDP = "torch.nn.parallel.distributed"
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_PIPELINING = "torch.distributed.pipelining.stage"
_FABRIC: list[tuple[str, Category, str]] = [
    ("_FabricModule", "module", "_forward_module"),
    ("_FabricOptimizer", "optimizer", "optimizer"),
]


class PlainWrappers(Parallelism):
    """DDP, `torch.compile`, activation checkpointing, pipeline stages, and trainers' wrappers."""

    libraries = ("accelerate",)
    is_passive = True
    classes = (
        KnownClass(_DDP, "DistributedDataParallel", "module", inner="module", label="DDP"),
        KnownClass("torch.nn.parallel.data_parallel", "DataParallel", "module", inner="module"),
        KnownClass("torch._dynamo.eval_frame", "OptimizedModule", "module", inner="_orig_mod"),
        KnownClass(_CHECKPOINTING, "ActivationWrapper", "module", "_checkpoint_wrapped_module"),
        KnownClass(_PIPELINING, "_PipelineStageBase", "module", inner="submod", label="pipeline"),
        KnownClass("accelerate.optimizer", "AcceleratedOptimizer", "optimizer", inner="optimizer"),
        KnownClass("accelerate.scheduler", "AcceleratedScheduler", "scheduler", inner="scheduler"),
        *(
            KnownClass(f"{name}.core.optimizer", "LightningOptimizer", "optimizer", "optimizer")
            for name in ("lightning.pytorch", "pytorch_lightning")
        ),
        *(
            KnownClass(f"{package}.wrappers", name, category, inner)
            for package in ("lightning.fabric", "lightning_fabric")
            for name, category, inner in _FABRIC
        ),
    )


PARALLELISM = PlainWrappers
