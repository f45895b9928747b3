"""Runs every operator on tensors with run-time sizes, by tracing it with symbolic ones."""
