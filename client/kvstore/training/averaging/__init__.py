"""Merges the models of workers that have trained independently. Start at `models.py`."""
