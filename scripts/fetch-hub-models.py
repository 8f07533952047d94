"""Downloads published models for the tests with the mark `hub`, which use no network themselves.

    python scripts/fetch-hub-models.py [--all]

Only configs and safetensors are fetched, into .tools/hub/. Without --all, the two smallest.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

MODELS = [
    "facebook/dinov2-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai/whisper-tiny",
    "google-t5/t5-small",
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
]

for name in MODELS if "--all" in sys.argv else MODELS[:2]:
    folder = Path(__file__).parents[1] / ".tools/hub" / name
    for file in ("config.json", "model.safetensors"):
        if not (folder / file).exists():
            hf_hub_download(name, file, local_dir=folder)
