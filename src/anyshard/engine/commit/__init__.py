"""What makes files a checkpoint: the transaction, the catalog of a root, and cleanup."""
