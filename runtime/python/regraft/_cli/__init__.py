"""The subcommands of `regraft` that need PyTorch."""
