"""Saving and loading weights and optimizer state."""
