"""torch modules, traced into ONNX graphs. torch, transformers and timm are imported here alone, and only to trace."""
