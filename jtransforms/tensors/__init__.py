"""Storages, layouts and `Tensor`: where mutation ends."""
