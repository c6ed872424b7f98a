"""What workers hold besides keys: its registry, its encoding, and how it travels between them."""
