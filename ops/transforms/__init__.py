"""Derivatives, as further steps on a trace."""
