"""Other tools' checkpoints: reading, writing and translating them."""
