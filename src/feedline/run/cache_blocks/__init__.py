"""`on_disk_cache` to `end_caching`: running the stages in between for each item that the cache lacks."""
