"""Checks that all workers train the same parameters, and that their values stay equal."""
