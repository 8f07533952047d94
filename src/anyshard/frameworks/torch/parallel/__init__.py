"""PyTorch's parallelisms and optimizer wrappers, described as shards."""
