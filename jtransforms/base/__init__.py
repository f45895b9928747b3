"""Types, shapes and small helpers. Nothing here traces or compiles."""
