"""Matrix products and distances."""
