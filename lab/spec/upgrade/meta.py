"""The `meta` block."""

from lab.spec.upgrade.draft import Draft

_WRITTEN_AT_RUN_TIME = (
    *("experiment", "trial", "session", "experiment_ts", "git_sha", "cuda_offset", "ckpt", "resume", "random_seed"),
)  # fmt: skip


def upgrade_meta(draft: Draft) -> None:
    meta = draft.block("meta")
    _evaluation(draft)
    draft.move("meta.num_cpus", "meta.search_resources.cpu")
    if draft.version == 4:
        draft.move("meta.num_gpus", "meta.search_resources.gpu")
    draft.ignore("meta", ["num_gpus"])
    if draft.version:
        draft.ignore("meta", ["search", "train_mode"])
        draft.ignore("meta", [key for key in meta if key in _WRITTEN_AT_RUN_TIME or key.endswith("prepath")])
        draft.drop_nulls("meta")
    if draft.version == 5 and draft.raw.get("search"):
        draft.fill("meta", {"search_sampler": "tpe"})


def _evaluation(draft: Draft) -> None:
    """`eval_frequency` counts only with `rigorous_eval`, which plays one episode in each evaluation env."""
    if rigorous := draft.take("meta.rigorous_eval"):
        counts_envs = draft.version != 5 and rigorous is not True
        draft.move("meta.eval_frequency", "meta.eval.frequency")
        episodes = rigorous if counts_envs else draft.get("env.num_envs") or 1
        draft.fill("meta.eval", {"frequency": 10_000, "episodes": episodes})
    elif draft.take("meta.eval_frequency") is not None:
        draft.ignored.append("meta.eval_frequency (without rigorous_eval; ours is meta.eval.frequency)")
