"""Averages a model's gradients while training goes on. Start at `gradients.py`."""
