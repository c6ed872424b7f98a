"""Finds a worker's job, and starts its servers under torchrun, MPI or Slurm. Start at `find_job.py`."""
