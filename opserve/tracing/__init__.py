"""NumPy code, run on stand-ins for its arrays, which write it down as a graph."""
