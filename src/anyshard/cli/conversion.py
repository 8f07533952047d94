"""To be deleted: moved to `anyshard.cli.convert`."""

from anyshard.cli.convert import parse_size as parse_size
