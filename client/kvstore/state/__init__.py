"""Saves and loads a job's state, and sends it to workers that join late."""
