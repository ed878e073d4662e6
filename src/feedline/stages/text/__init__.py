"""Text for language models: tokenizing, chat templates, and the inputs of a causal model."""
