"""The drivers of `kvserver.core.worker`: within this process, or over sockets from a background thread."""
