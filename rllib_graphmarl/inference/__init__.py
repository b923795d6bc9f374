"""The saved policy and its ONNX export. Nothing here imports Ray."""
