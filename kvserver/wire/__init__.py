"""The messages between processes, and their encoding. No I/O."""
