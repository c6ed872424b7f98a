"""Takes over a program that was written for torch's DDP: `kvstore run` and `kvstore.patch()`."""
