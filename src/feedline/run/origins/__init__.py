"""Finding the records that an item was made of, where the logs of `core/lineage.py` do not say."""
