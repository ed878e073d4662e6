"""Tables that other libraries write: Arrow and Mosaic files, and random access to Parquet."""
