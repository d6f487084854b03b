"""The built-in ops. Each package is a family, and every module in it is imported."""
