"""Chooses the plan that each step runs, alike on all ranks."""
