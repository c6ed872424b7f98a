"""A worker's part in an elastic job: its step boundaries, and the state that it hands to newcomers."""
