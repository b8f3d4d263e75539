"""Where transitions wait to be learned from. Importing this registers the lab's memories."""

from lab.memory import hindsight, prioritized, replay, rollout, sequence

__all__ = ["hindsight", "prioritized", "replay", "rollout", "sequence"]
