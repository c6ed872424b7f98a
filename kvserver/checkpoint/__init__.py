"""The checkpoint format: its directory, manifest and tensor files. It needs no torch."""
