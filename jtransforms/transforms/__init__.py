"""The function transforms."""
