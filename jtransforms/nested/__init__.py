"""Nested tensors: ragged batches without padding."""
