"""Models that FSDP2 or tensor parallelism has sharded. Each shard is averaged with its counterparts."""
