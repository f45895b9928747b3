"""Operators that return views."""
