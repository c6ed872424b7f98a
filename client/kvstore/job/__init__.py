"""How a worker finds its job."""
