"""ONNX files read into the graph form."""
