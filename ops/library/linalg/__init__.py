"""Matrix products and other functions of matrices."""
