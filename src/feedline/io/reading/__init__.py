"""The reader stage: which files or parts of files a lane reads, in what order, and where it stands in them."""
