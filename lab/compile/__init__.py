"""Turns functions on tensors into machine code, and knows when it must not."""
