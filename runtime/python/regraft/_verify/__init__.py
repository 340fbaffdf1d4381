"""`regraft verify`: finds wrong rules by running them. docs/testing.md describes it."""
