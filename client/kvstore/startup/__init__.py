"""What runs when Python starts under `kvstore run`, which puts this folder on `PYTHONPATH`."""
