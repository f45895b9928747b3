"""The two ways in which `make_fx` turns a trace into Python code."""
