"""Timing a run from outside its stages. Nothing here is loaded or called unless a profile is being taken."""
