"""Stages that hold items in order to group them: by key, by length, or into rows of tokens."""
