"""Ops that make, convert and rearrange tensors."""
