"""Random access to the records of local tar and JSON Lines files."""
