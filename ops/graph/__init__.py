"""Graphs of ops. A request goes graph → trace → backward pass → program, and one op is a graph of one node."""
