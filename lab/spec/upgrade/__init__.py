"""All that the lab knows of SLM Lab's two dialects. A spec in our own passes through unchanged.

Keys that only SLM Lab has are translated in any spec. Its defaults, and its habit of ignoring keys that belong to
another component, apply only to a spec that was recognisably written for it.
"""

from collections.abc import Callable

from lab.spec.released import complete_released
from lab.spec.upgrade.algorithm import upgrade_algorithm
from lab.spec.upgrade.draft import Draft
from lab.spec.upgrade.env import upgrade_env
from lab.spec.upgrade.meta import upgrade_meta
from lab.spec.upgrade.net import upgrade_nets
from lab.spec.upgrade.search import upgrade_search
from lab.spec.upgrade.shape import reshape

__all__ = ["Draft", "upgrade"]


def upgrade(draft: Draft, override: Callable[[], None]) -> None:
    """`override` runs once the spec has today's outline, and before its keys are translated."""
    reshape(draft)
    complete_released(draft.block("agent"))  # so that an override still sees a spec that is filled in
    override()
    upgrade_env(draft)
    upgrade_algorithm(draft)
    upgrade_nets(draft)
    upgrade_meta(draft)
    upgrade_search(draft)
