"""The names of other tools' files, as far as they matter outside those tools' own readers.

A save writes some of them, must not overwrite others, and a conversion replaces or copies them.
What only one reader needs is in its module under `interop/formats/`.
"""

import re

INDEX_SUFFIX = ".index.json"
MODEL_FILE = "model.safetensors"
MODEL_INDEX = MODEL_FILE + INDEX_SUFFIX
ADAPTER_FILE = "adapter_model.safetensors"
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
DESCRIPTIONS = (CONFIG, "generation_config.json", ADAPTER_CONFIG)  # of the weights beside them
TRAINER_STATE = "trainer_state.json"
DCP_METADATA = ".metadata"
DCP_DATA = re.compile(r"__\d+(_\d+\.distcp|\.metadata)")  # all of a DCP folder's other files

# torchtitan takes a folder of this name that has no `.metadata` for abandoned: it starts from step
# 0, and deletes the folder. So ours have one. It is a pickle of one name that cannot be imported,
# and DCP's error for the folder quotes that name.
STEP_FOLDER = re.compile(r"step-(0|[1-9][0-9]{0,17})")
NOTICE_TO_DCP = (
    b"canyshard wrote this checkpoint; load it with anyshard, or convert it with "
    b"`anyshard convert --to dcp`\nMetadata\n."
)

# Lightning's own classes fail on a folder with nothing but "Is a directory", so ours have this.
NOTICE_TO_LIGHTNING = {
    "HOW_TO_LOAD.txt": (
        b"anyshard wrote this checkpoint. Resume it with anyshard.integrations.lightning.Trainer.\n"
        b"For load_from_checkpoint or Lightning's own Trainer, make a .ckpt file of it:\n\n"
        b"    anyshard convert THIS_FOLDER OUT.ckpt --to lightning\n"
    )
}

# transformers' Trainer resumes a folder without these two files with a fresh optimizer, and says
# nothing. So ours have them. Each is a pickle of `torch.device(text)`, which `torch.load` allows
# even with `weights_only`, and whose error quotes the text. Under FSDP and DeepSpeed the Trainer
# fails before it opens them, so the text has a file of its own too.
_TO_TRAINER = (
    "anyshard wrote this checkpoint, and the stock Trainer cannot read its optimizer. Resume with "
    "anyshard.integrations.transformers.Trainer, or from the result of "
    "`anyshard convert RUN OUT --to trainer`"
)
_FAILING_PICKLE = b"\x80\x02ctorch\ndevice\nX%b%b\x85R." % (
    len(_TO_TRAINER).to_bytes(4, "little"),
    _TO_TRAINER.encode(),
)
NOTICES_TO_TRAINER = {
    "optimizer.pt": _FAILING_PICKLE,
    "scheduler.pt": _FAILING_PICKLE,
    "HOW_TO_LOAD.txt": _TO_TRAINER.encode() + b"\n",
}

# Any of these shows that a folder holds another tool's checkpoint.
CHECKPOINT_FILE = re.compile(
    r".*\.(safetensors|pt|pth|ckpt|distcp|pdparams|pdopt|index\.json)|\.metadata|latest"
    r"|(pytorch_|adapter_|optimizer|model).*\.bin|trainer_state\.json"
)
# These show it even in a folder that we have pruned, where an `outputs.pt` is an evaluator's.
TRAINING_FILE = re.compile(
    r"(adapter_|pytorch_|peft_)?model\.(safetensors|bin|pt)|.*\.(index\.json|ckpt|pdparams)"
    r"|\.metadata|latest|trainer_state\.json|optimizer\.(pt|bin)|random_states_\d+\.pkl"
)
# verl's SFT trainer puts its data loaders' positions in a folder while the save there is running.
LOADER_FILE = re.compile(r"data_\d+\.pt")
# A reader starts from one of these, so a writer puts it in place last.
ENTRY_FILE = re.compile(
    r"(adapter_|pytorch_|peft_)?model\.(safetensors|bin)|.*\.index\.json|\.metadata"
)
# Only the conventional names: any other weights in the folder are not this checkpoint's.
REPLACEABLE_FILE = re.compile(
    r"(model|pytorch_model|adapter_model|peft_model|optimizer|master_weights)(-\d+(-of-\d+)?)?"
    r"\.(safetensors|bin)(\.index\.json)?|\.metadata|__\d+_\d+\.distcp"
    r"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|trainer_state\.json|training_args\.bin"
)
