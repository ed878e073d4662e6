"""What every other layer stands on: stages, streams, positions, buffers, seeds and errors."""
