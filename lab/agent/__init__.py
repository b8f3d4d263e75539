"""An algorithm with its nets, memory and normalisers; and the policy that is saved from it."""
