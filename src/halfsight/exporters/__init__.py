"""Export of a controller to ONNX."""
