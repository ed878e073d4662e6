"""Files of token ids: Megatron's pairs, NumPy's arrays and bare values."""
