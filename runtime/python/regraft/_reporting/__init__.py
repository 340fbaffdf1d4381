"""What `regraft.report` tells of a model."""
