"""Arithmetic on broadcast operands."""
