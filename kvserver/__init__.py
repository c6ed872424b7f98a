"""The parameter server. Training scripts import `kvstore`; this package is run as a command."""

__version__ = "0.2.0"
