"""How a worker finds its job, and starts servers under torchrun, MPI or Slurm. Start at `find_job.py`."""
