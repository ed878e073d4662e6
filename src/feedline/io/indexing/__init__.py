"""Reading records by their number, from local files and URLs."""
