"""Monitoring of a job: worker statistics, the timeline, the live view, metrics and logs."""
