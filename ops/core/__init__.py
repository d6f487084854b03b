"""What an op is: its declaration, its schema and one checked call of it."""
