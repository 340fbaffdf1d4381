"""The engine's terms and rule files, as Python sees them. Nothing here imports PyTorch."""
