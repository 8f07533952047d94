"""`--to hf`: the weights alone, as `save_pretrained` writes them."""

import json
import sys
from dataclasses import replace
from math import prod

from anyshard.engine.commit.folder import INDEX
from anyshard.errors import some
from anyshard.format.dtypes import VALUE
from anyshard.interop.translate.experts import as_saved
from anyshard.interop.writing.assets import TRAINING, parse_config
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.model import for_pytorch, model_of
from anyshard.tools.convert.shards import write_shards
from anyshard.tools.inspect import natural


def write(job: Job) -> None:
    job = for_pytorch(job)
    job.require_weights()
    entries = job.source.entries
    keys, ties, assets, single = model_of(job)
    if "config.json" not in assets and single is None:
        job.note("there is no config.json for these weights; from_pretrained needs one added")
        keys |= ties  # nothing would tell a reader of them
    elif single is None and parse_config(assets["config.json"]).get("tie_word_embeddings") is False:
        keys |= ties  # tied by hand
    if own := [name for name in keys if entries[entries[name].alias or name].ranks]:
        job.note(f"buffers that differed between ranks take the lowest rank's copy: {some(own)}")
    below = (name for name in entries if name.startswith(f"{job.weights}/"))
    if plain := [name for name in below if entries[name].dtype == VALUE]:
        job.note(f"left out, since safetensors holds only tensors: {some(plain)}")
    outputs = {keys[name]: job.output(name) for name in sorted(keys, key=natural)}
    parameters = sum(prod(entries[n].shape) for n in keys if entries[n].role == "parameter")
    if "config.json" in assets:
        shapes = {key: output.shape for key, output in outputs.items()}
        parts = as_saved(parse_config(assets["config.json"]), shapes)
        outputs = {
            saved: outputs[key]._replace(box=box, shape=shape)
            for saved, (key, box, shape) in parts.items()
        }

    def file_name(number: int, count: int) -> str:
        if count == 1:
            return single or "model.safetensors"
        return f"model-{number:05d}-of-{count:05d}.safetensors"

    job.expect(outputs.values())
    for path, data in assets.items():
        if not TRAINING.fullmatch(path):
            job.folder.put(path, data)
    if single is not None:
        job = replace(job, max_shard_size=sys.maxsize)
    weight_map = write_shards(job, outputs, file_name)
    if len(set(weight_map.values())) > 1:
        size = sum(output.nbytes for output in outputs.values())
        metadata = {"total_parameters": parameters, "total_size": size}
        index = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
        job.folder.put(INDEX, index.encode() + b"\n")
