"""Running per-item stages on a pool: one ordered, bounded window, whatever the pool is made of."""
