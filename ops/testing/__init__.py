"""The generic checks, and the calls that they try."""
