"""How an env's observations and actions map to the flat tensors that the rest of the lab uses."""
