"""A plan as its user wrote it, with what compiling does to each stage."""
