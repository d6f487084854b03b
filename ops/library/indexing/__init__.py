"""Ops that read or write the places which indices name."""
