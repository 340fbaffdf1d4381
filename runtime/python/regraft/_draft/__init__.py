"""Writes a rule from two Python functions."""
