"""What operators do to nested tensors. Each module registers its handlers."""
