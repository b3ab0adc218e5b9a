"""The one way out: a fitted model, its decision, its folder and its ONNX file."""
