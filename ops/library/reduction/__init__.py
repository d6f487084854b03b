"""Ops that sum, scan or rank along axes."""
