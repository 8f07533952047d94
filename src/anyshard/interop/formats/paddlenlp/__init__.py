"""PaddleNLP's unified checkpoints."""

from anyshard.interop.formats.base import Format, FormatWriter
from anyshard.interop.formats.paddlenlp import files, reader, writer

FORMAT = Format(files.NAME, reader.read_folder, writer=FormatWriter("paddlenlp", writer.write))
PARENT_FORMAT = Format(files.NAME, files.refuse_parent)
