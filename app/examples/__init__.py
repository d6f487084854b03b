"""Requests that run as they stand, for the descriptions, the explorer and /docs."""
