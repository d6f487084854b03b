"""What `opserve.torch` and `opserve.jax` share. It imports neither framework."""
