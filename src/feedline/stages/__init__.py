"""The operations. Each file holds one algorithm; counting, marks and replay come from the core."""
