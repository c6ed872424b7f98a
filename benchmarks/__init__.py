"""Benchmarks of kvstore beside Gloo, DDP and MXNet, on shaped links. See `python -m benchmarks --help`."""
