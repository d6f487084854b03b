"""The path of a request: guard, read, admit, compute, reply, count."""
