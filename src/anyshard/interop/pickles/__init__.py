"""Reads pickles and `torch.save` files without running them."""
