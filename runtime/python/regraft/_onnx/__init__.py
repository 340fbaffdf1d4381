"""Between ONNX models and the engine's graphs. Nothing here imports PyTorch."""
