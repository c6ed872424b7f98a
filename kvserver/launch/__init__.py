"""Starting a job's processes on this machine, and seeing them to their end."""
