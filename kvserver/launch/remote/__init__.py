"""Other machines: the launcher runs an agent on each, through ssh, and calls that agent's `Machine`."""
