"""Evidence that the service holds up: `python -m bench.stress`. All load goes to servers started here, on loopback."""
