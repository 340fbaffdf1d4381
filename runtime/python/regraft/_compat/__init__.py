"""PyTorch as regraft needs to know it: its private interfaces, schemas and literals."""
