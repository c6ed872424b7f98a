"""Clips and unscales gradients by a norm that is known before their means have arrived."""
