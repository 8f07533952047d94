"""What `--to trainer` and `--to lightning` share: state as a stock trainer would have saved it.

What would not resume as it was saved is refused, where `--to torch` gives the nearest thing.
"""

from typing import Any

from anyshard.errors import CheckpointError, printable, some
from anyshard.format import values
from anyshard.format.dtypes import DTYPES, VALUE
from anyshard.format.names import GROUP, SCHEDULE, is_under
from anyshard.format.records import GroupRecord, Settings
from anyshard.interop.writing.job import Job, Output
from anyshard.interop.writing.torchstate import StateBuilder
from anyshard.layout import Box
from anyshard.state.schedules import has_objects

WEIGHTS_ALONE = "Take the weights alone with --to hf"


def refusal(job: Job, reason: str, cure: str) -> CheckpointError:
    return CheckpointError(f"{printable(job.source.path)} {reason}. {cure}")


def require_unshrunk(job: Job) -> None:
    if job.source.manifest is not None and job.source.manifest.weights_only:
        raise refusal(job, "was shrunk to its weights", WEIGHTS_ALONE)


def require_exact(job: Job) -> None:
    """Refuse a source, or options, with which training would not go on as it was."""
    if job.weights != "model":
        raise CheckpointError(
            "a trainer resumes the weights that its optimizer trained. Drop --weights, or take "
            "those weights alone with --to hf"
        )
    if job.source.lossy:
        raise refusal(
            job,
            f"is lossy ({some(job.source.lossy)}), so it cannot resume bit for bit",
            "Resume it with anyshard, save without `compress` and `omit`, and convert that",
        )
    index = job.scanner.index
    weights = (name for name in job.source.entries if is_under(name, job.weights))
    has_masters = any(map(index.master_of, weights))
    if has_masters and job.dtype != "float32":
        raise refusal(
            job,
            "has master weights, for which a stock checkpoint has no place",
            "Give --dtype fp32, and resume with an fp32 model: the masters become its weights",
        )
    if job.dtype is not None and not has_masters:
        raise CheckpointError(
            "cast weights would not fit the optimizer's state. Drop --dtype, or take the weights "
            "alone with --to hf"
        )


class StockState(StateBuilder):
    """Builds the parts of a stock checkpoint.

    Attributes:
        assumed: How the optimizers stepped, for checkpoints that do not record it.
    """

    def __init__(self, job: Job, by_name: bool = False) -> None:
        super().__init__(job, by_name)
        self.names_parameters = by_name  # an optimizer with names refuses a new group without them
        self.assumed: Settings = {}

    def has(self, name: str) -> bool:
        return name in self.entries or bool(self._names.children(name))

    def of_rank(self, name: str, rank: int = 0) -> Any:
        """A part of the state as that rank had it. Stock checkpoints mostly hold rank 0's."""
        return self._node(name, rank)

    def optimizer(self, name: str) -> Any:
        """Its state dict."""
        records = self._records(name, GROUP, GroupRecord)
        positions = {record.position for record in records if record.order is not None}
        if not records or positions != set(range(len(records))):
            raise refusal(
                self.job,
                f"does not record one order for the parameters of {printable(name)}, and a stock "
                "checkpoint goes by position",
                "Resume it with anyshard in one process, save, and convert that",
            )
        return self._optimizer(name)

    def scheduler(self, name: str) -> Any:
        state = self._node(name, 0)
        is_list = f"{name}/{SCHEDULE}" in self._names.children(name) and isinstance(state, list)
        if is_list or has_objects(state):
            raise refusal(
                self.job,
                f"has a scheduler, {printable(name)}, whose state only live objects can rebuild",
                WEIGHTS_ALONE,
            )
        return state

    def _kernel(self, record: GroupRecord, name: str) -> Settings:
        """A fused step rounds otherwise, and `load_state_dict` takes the choice from the file."""
        defaults = super()._kernel(record, name)
        if record.kernel is not None:
            return record.kernel
        if not defaults:
            return {}
        assumed = {key: value for key, value in self.assumed.items() if key in defaults}
        how = "a fused step" if assumed.get("fused") else "PyTorch's default step"
        self._note(f"`fused` and `foreach` were not recorded, so {how} is assumed for", name)
        return defaults | assumed

    def _unpack(self, name: str, packed: values.Packed) -> Any:
        if packed.framework == values.PYTHON and packed.kind != "bytesio":
            raise refusal(
                self.job,
                f"has a dataclass, an enum or the like in {printable(name)}, which cannot be "
                "rebuilt without its class",
                "--to torch gives everything, with dicts and values in their place",
            )
        return super()._unpack(name, packed)

    def _plain(self, value: Any, name: str) -> Any:
        """A callback gets back the types that it gave. Optimizers must pass `weights_only`."""
        is_record = any(map(self.has, (f"{name}/{GROUP}", f"{name}/{SCHEDULE}")))
        return super()._plain(value, name) if is_record else value

    def _tensor(self, output: Output) -> object:
        entry = self.entries[output.name]
        if entry.dtype != VALUE and entry.origin.startswith("numpy"):
            raw = self.job.read(output, Box.whole(output.shape))
            return raw.view(DTYPES[output.dtype].numpy)
        return super()._tensor(output)
