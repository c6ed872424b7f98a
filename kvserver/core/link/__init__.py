"""One connection: flow control, its window, and how it resumes. Start at `flow_control.py`."""
