"""What travels between processes, and its bytes. No I/O."""
