"""Elementary functions of each element."""
