"""Floats held as small integers, and the products of those."""
