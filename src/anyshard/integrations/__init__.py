"""One-line adoption in other training libraries. Each module needs the extra of its name."""
