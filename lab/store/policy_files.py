"""A session's best.pt and last.pt."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError, describe
from lab.core.secrecy import masked
from lab.core.snapshot import current
from lab.core.state import capture
from lab.spaces.spaces import Spaces
from lab.store.checkpoints import Damaged, load_tensors, save_tensors
from lab.store.migrations import upgrade_policy
from lab.store.records import require_format
from lab.store.user_code import for_policy


@dataclass
class PolicyFiles:
    trial_folder: Path
    spec: dict[str, Any]
    spaces: Spaces

    def content(self, session: int, policy: dict[str, Any]) -> dict[str, Any]:
        """A policy is made to be shared, so its spec has no secrets."""
        code = policy.get("code") or for_policy(current())  # those in checkpoints of formats 1 and 2 have none
        own = policy | {"code": code, "wrappers": capture(policy["wrappers"])}
        return {"spec": masked(self.spec), "spaces": self.spaces.to_dict(), "session": session, **own}

    def save(self, session: int, policies: dict[str, dict[str, Any]]) -> None:
        """Until a session has both policies, the one stands in for the other."""
        if latest := policies.get("last") or policies.get("best"):
            for which, policy in ({"best": latest, "last": latest} | policies).items():
                save_tensors(self.trial_folder / f"s{session}" / f"{which}.pt", self.content(session, policy))


def read_policy_file(file: Path) -> dict[str, Any]:
    """Its content, in the current format."""
    try:
        content = load_tensors(file)
    except (Damaged, IsADirectoryError, pickle.UnpicklingError, TypeError, ValueError):  # or it holds something else
        raise no_policy(file) from None
    except Exception as error:  # no fault of the file's
        raise SpecError(f"{file}: cannot be read ({getattr(error, 'strerror', None) or describe(error)}).") from None
    require_format(content, file)
    try:
        upgrade_policy(content)
    except (LookupError, TypeError):
        raise no_policy(file) from None
    return content


def no_policy(file: Path) -> SpecError:
    return SpecError(f"{file}: is damaged, or is not a policy file. Give a run folder, or its best.pt or last.pt.")
