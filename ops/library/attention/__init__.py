"""Attention, and the other layers of language models."""
