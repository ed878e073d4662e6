"""Writing items as shards."""
