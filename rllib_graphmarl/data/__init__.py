"""The array types that all other packages exchange."""
