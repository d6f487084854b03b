"""Comparisons, logic on booleans and on bits, and selection."""
