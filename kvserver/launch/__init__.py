"""Starts a job's processes on this machine, and supervises them until they end."""
