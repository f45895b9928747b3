"""What `jit`, control flow and `checkpoint` share: tracing a function under the live levels."""
