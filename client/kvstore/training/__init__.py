"""Data-parallel training. Start at `parallel.py`. The timer and the sampler need no torch."""
