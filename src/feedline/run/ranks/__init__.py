"""The other ranks of a job: finding this process's place among them, and agreeing on where an epoch ends."""
