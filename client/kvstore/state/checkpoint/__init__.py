"""Implements `save_checkpoint` and `load_checkpoint`. The file format is in `kvserver.checkpoint`."""
