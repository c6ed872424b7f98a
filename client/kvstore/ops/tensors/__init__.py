"""Converts the user's dense and sparse tensors to the arrays that the core sends and fills."""
