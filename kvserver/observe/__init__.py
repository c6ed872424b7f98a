"""Seeing inside a job: a worker's statistics, the timeline, the live view, metrics and logs."""
