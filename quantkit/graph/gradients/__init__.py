"""Reverse-mode gradients of activations. A graph runs on a stand-in for the backend, which keeps a tape."""
