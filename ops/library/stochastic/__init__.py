"""Ops that draw random numbers. Each is a composite that hands `KEY` to a kernel."""
