"""The state of a job besides its rounds: what is saved, loaded, and handed to a newcomer."""
