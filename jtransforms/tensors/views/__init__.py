"""The primitive views, and chains of them."""
