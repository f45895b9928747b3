"""The operators behind `jtransforms.linalg`."""
