"""What steers a training loop, with or without torch: when to stop, and which samples come next."""
