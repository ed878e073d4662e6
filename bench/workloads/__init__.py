"""One module for each area. The runner finds them by listing this folder."""
