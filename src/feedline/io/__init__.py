"""Files: listing, opening, parsing, indexing, decoding and writing them, on disk or behind a URL."""
