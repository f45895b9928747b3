"""What turns a definition into an operator, and the families of primitives."""
