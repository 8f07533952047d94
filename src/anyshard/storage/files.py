"""To be deleted: moved to `anyshard.storage.local.files`."""

from anyshard.storage.local.files import FileWriter as FileWriter
