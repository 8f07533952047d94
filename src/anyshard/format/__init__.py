"""What is in a checkpoint's files, as `docs/format.md` specifies it."""
