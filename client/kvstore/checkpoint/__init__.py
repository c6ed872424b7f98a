"""Saving and loading all that a job needs to go on: the store's keys, and the workers' registered state."""
