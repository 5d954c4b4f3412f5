"""Activation statistics, and the methods that use them to round weights with less loss."""
