"""Whole models, stored as versions that others fetch."""
