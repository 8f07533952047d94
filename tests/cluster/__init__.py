"""Real multi-node `torchrun` on test hosts, which are namespaces inside a sandbox."""
