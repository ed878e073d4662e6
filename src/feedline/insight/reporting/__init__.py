"""From measurements to a verdict, a table, a trace and a page."""
