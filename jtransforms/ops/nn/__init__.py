"""The operators behind `jtransforms.nn.functional`."""
