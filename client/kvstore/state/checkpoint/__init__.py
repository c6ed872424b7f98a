"""`save_checkpoint` and `load_checkpoint`. The files themselves are `kvserver.checkpoint`'s."""
