"""Saved policies: choose, load, play and export."""
