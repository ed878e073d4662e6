"""One pass over a plan: compiling it, driving it, and saving and checking its state."""
