"""The HTTP service and the `opserve` command."""
