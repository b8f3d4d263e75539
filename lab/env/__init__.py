"""Gymnasium in, batched steps out."""
