"""Making, converting, filling and printing tensors."""
