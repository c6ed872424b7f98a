"""Follows autograd's backward passes, and hands each gradient to the exchange. Start at `hooks.py`."""
