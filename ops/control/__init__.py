"""Control flow inside models: branches, loops, and the sequences and optional values that pass through them."""
