"""Between FX graphs and the engine's graphs."""
