"""regraft in other tools: transformers, DeepSpeed's configurations and FX passes."""
