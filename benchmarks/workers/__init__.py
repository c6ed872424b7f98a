"""What runs in each worker of a benchmark. Every workload fails if its values are wrong.

Libraries are imported on demand, because MXNet's environment has no torch and light workers must not load it.
"""
