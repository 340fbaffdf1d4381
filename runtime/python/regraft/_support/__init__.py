"""Errors, files and the installation. Nothing here knows graphs or PyTorch."""
