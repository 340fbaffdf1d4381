"""Rule sets with their options, and the layouts that they give a model."""
