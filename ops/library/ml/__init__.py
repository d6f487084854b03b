"""The preprocessing and the models of scikit-learn and its kin, which ONNX keeps in the domain ai.onnx.ml."""
