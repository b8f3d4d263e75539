"""Maths without state of its own beyond statistics and random streams. Tensors lead with the session axis."""
