"""Sums the pushes of one host's workers, so that they cross the network once each way."""
