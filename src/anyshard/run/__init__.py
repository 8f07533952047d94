"""What users call: saving, loading, and the checkpoints of a run."""
