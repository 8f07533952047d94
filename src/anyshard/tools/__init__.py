"""Work on checkpoints outside a run, in one process."""
