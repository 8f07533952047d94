"""Paddle's flex checkpoints: the folders of `paddle.distributed.save_state_dict`."""

from anyshard.interop.formats.base import Format
from anyshard.interop.formats.paddleflex import index, reader

FORMAT = Format(index.NAME, reader.read_folder, reader.read_file)
