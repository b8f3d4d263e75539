"""Where transitions wait to be learned from. Importing this registers the lab's memories."""

from lab.memory import prioritized, replay, rollout, sequence

__all__ = ["prioritized", "replay", "rollout", "sequence"]
