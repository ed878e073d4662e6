"""One parser for each file format. `Format.records` runs any of them on an open binary stream."""
