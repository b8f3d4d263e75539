"""Writes each session's best.pt and last.pt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.experiment.checkpoint import save_tensors
from lab.experiment.session import Session
from lab.spaces.spaces import Spaces


@dataclass
class PolicyFiles:
    trial_folder: Path
    spec: dict[str, Any]
    spaces: Spaces

    def content(self, session: int, policy: dict[str, Any]) -> dict[str, Any]:
        return {"spec": self.spec, "spaces": self.spaces.to_dict(), "session": session, **policy}

    def save(self, session: Session) -> None:
        """Until a session has both policies, the one stands in for the other."""
        if latest := session.policies.get("last") or session.policies.get("best"):
            for which, policy in ({"best": latest, "last": latest} | session.policies).items():
                path = self.trial_folder / f"s{session.number}" / f"{which}.pt"
                save_tensors(path, self.content(session.number, policy))
