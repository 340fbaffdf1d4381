"""Makes a model with distributed parameters behave as the plain one."""
