"""Several inputs, one output: concatenating, pairing, taking turns, joining and mixing."""
