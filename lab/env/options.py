"""The `env` block."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lab.core.options import Fraction, Options, PerRow, Positive, PositiveCount, Real, count_up_to, idle_if, key_error
from lab.ops.schedules import Schedule

_Side = Annotated[int, *count_up_to(4096)]
_InfoKey = Annotated[str, Field(pattern=r'^[^,"\r\n]*[^,"\s]$')]
_PIXEL_DEFAULTS = {"image_downsize": [84, 84]}
_ATARI_DEFAULTS = _PIXEL_DEFAULTS | {
    "frame_skip": 4,
    "frame_op": "concat",
    "reward_scale": "sign",
    "life_loss_info": True,
}


def is_atari(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(r"(ale_py:)?(ALE/|\w+NoFrameskip-v\d)", name))


def is_ale_vector(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"ale_py[\w.]*:AtariVectorEnv", name))


def _by_dotted_path(curriculum: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`-s env.curriculum.config.slope=...` nests what a spec writes as "config.slope"."""
    flat: dict[str, Any] = {}
    for key, value in curriculum.items():
        nests = isinstance(value, dict) and value and not value.keys() & Schedule.model_fields.keys()
        for path, own in _by_dotted_path(value, f"{prefix}{key}.").items() if nests else [(f"{prefix}{key}", value)]:
            flat[path] = flat[path] | own if isinstance(flat.get(path), dict) and isinstance(own, dict) else own
    return flat


class WrapperOptions(Options):
    """A wrapper around each env. A bare name will do."""

    name: str
    """A registered wrapper, a class in `gymnasium.wrappers`, or `module:Class`."""
    kwargs: dict[str, Any] = {}
    """Its arguments after the env."""


class CurriculumSchedule(Schedule):
    """A schedule whose values may be negative."""

    start_val: Real
    """The value up to `start_step`; with no_decay, always."""
    end_val: Real | None = None
    """The value from `end_step` on. Null: `start_val`."""


class SelfPlayOptions(Options):
    """Who the learner meets in a turn-based game of two."""

    copies: Annotated[int, *count_up_to(64)] = 5
    """How many recent copies of its policy are kept. They are spread over its envs."""
    interval: PositiveCount | None = None
    """Frames between new copies. Null: a twentieth of the run."""
    random_share: Fraction = 0.2
    """The share of training games against a random player."""


class EnvOptions(Options):
    name: str
    """A Gymnasium id, a registered env, `module:Class` or `file.py:Class`. It may be a vector env, or PettingZoo's."""
    max_frame: PositiveCount = 100_000
    """Frames for each session: steps summed over its envs, or offline, the samples trained on."""
    num_envs: Annotated[int, *count_up_to(65_536)] = 1
    """Envs for each session."""
    max_t: PositiveCount | None = None
    """Truncate episodes at this many steps, in place of the env's own limit."""
    kwargs: dict[str, Any] = {}
    """Arguments for the env's constructor. `{"$tuple": [...]}` is a tuple, and `{"$array": [...]}` an array."""
    wrappers: list[Annotated[WrapperOptions, BeforeValidator(lambda x: {"name": x} if isinstance(x, str) else x)]] = []
    """Wrappers, innermost first."""
    frame_skip: Annotated[int, *count_up_to(1000)] = 1
    """Repeat each action this many times, summing the rewards. Atari: 4."""
    from_pixels: bool = False
    """Observe the env's rendered frames in place of its own observations."""
    image_downsize: tuple[_Side, _Side] | None = None
    """Resize images to this width and height. Atari and `from_pixels`: [84, 84]."""
    grayscale: bool = False
    """Turn colour images grey. On by default where images are resized."""
    frame_op: Literal["concat", "stack"] | None = None
    """Show the net the last observations: joined along their first axis, or along a new one. Atari: concat."""
    frame_op_len: Annotated[int, *count_up_to(1024)] | None = None
    """How many. 4 by default if `frame_op` is set."""
    reward_scale: PerRow[Literal["sign"] | Real | None] = None
    """Learn from the reward's sign, or from the reward times this. Logged returns stay raw. Atari: sign."""
    normalize_obs: bool | Literal["auto"] = "auto"
    """Standardise each feature other than pixels by its running mean and variance.

    auto works in any units. It leaves flags and one-hot codes alone, and passes over outliers. True is VecNormalize's.
    """
    clip_obs: Positive | None = None
    """Then clip to ± this. 10 by default when normalising."""
    normalize_reward: bool | Literal["auto"] = "auto"
    """auto: scale rewards to `return_size`. True: divide them by the running deviation of the discounted return.

    It is off by default where another key is in the reward's units, such as `reward_scale`, `v_max` or `fixed_alpha`.
    """
    return_size: Positive | None = None
    """For auto: what the learner sees as the largest recent discounted return. Null: the algorithm's own."""
    clip_reward: Positive | Annotated[list[Real], Field(min_length=2, max_length=2)] | None = None
    """Clip to ± this, or to [low, high]. With `normalize_reward` true, it comes after that, and is 10 by default."""
    life_loss_info: bool = False
    """Atari only, and on by default there: a lost life ends the episode for the learner, while the game goes on."""
    action_mask: bool = True
    """Obey the env's mask: `action_mask` in its `info` or its observation, or its `action_masks()`."""
    array_env: bool = True
    """Step all copies at once where an array or vector version of the env does all that this block asks."""
    log_info: dict[_InfoKey, Literal["sum", "mean", "last", "min", "max"]] = {}
    """Keys of `info`, each with how an episode's values are summed up. Each becomes the column `info.<key>`."""
    constraints: dict[_InfoKey, Real] = {}
    """Keys of `info`, each with the most that its sum over an episode may be, on average. They are logged too."""
    curriculum: dict[str, CurriculumSchedule] = {}
    """Attributes of the env or a wrapper, or dotted paths into them, each with a schedule. It is set at each reset."""
    self_play: SelfPlayOptions = SelfPlayOptions()
    """For a turn-based game of two."""

    @property
    def time_limit(self) -> int | None:
        """That which the spec sets, in either way."""
        limit = self.max_t or self.kwargs.get("max_episode_steps")
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def is_bare(self) -> bool:
        """Whether nothing has to be done to each copy on its own."""
        return self.array_env and not (self.wrappers or self.from_pixels or self.frame_skip > 1 or self.curriculum)

    def for_evaluation(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """This block at the end of its curriculum, with the `changes` of `meta.eval.env`."""
        block = self.model_dump()
        block["curriculum"] = {name: schedule.at(2**62, 1) for name, schedule in self.curriculum.items()}
        kwargs = changes.get("kwargs", {})
        same = changes.get("name", self.name) == self.name and isinstance(kwargs, dict)
        return block | dict(changes) | {"kwargs": self.kwargs | kwargs if same else kwargs}

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if is_atari(given.get("name")):
            given = _ATARI_DEFAULTS | given
        kwargs = given.get("kwargs", {})
        if is_ale_vector(given.get("name")) and isinstance(kwargs, dict) and "reward_clipping" not in kwargs:
            given = {"reward_scale": "sign"} | given | {"kwargs": kwargs | {"reward_clipping": False}}  # true scores
        if isinstance(given.get("curriculum"), dict):
            given = given | {"curriculum": _by_dotted_path(given["curriculum"])}
        if isinstance(limits := given.get("constraints"), dict) and isinstance(
            logged := given.get("log_info", {}), dict
        ):
            given = given | {"log_info": logged | {key: "sum" for key in limits if key not in logged}}
        if given.get("from_pixels"):
            given = _PIXEL_DEFAULTS | given
        given = {"grayscale": bool(given.get("image_downsize"))} | given
        if given.get("reward_scale") is not None or given.get("clip_reward") is not None:
            given = {"normalize_reward": False} | given
        # Null means "not chosen" for these, so that switching on what they belong to also works in a saved spec.
        implied = {
            "frame_op_len": 4 * bool(given.get("frame_op")),
            "clip_obs": 10 * (given.get("normalize_obs") not in (None, False, "auto")),
            "clip_reward": 10 * (given.get("normalize_reward") not in (None, False, "auto")),
        }
        return given | {key: value for key, value in implied.items() if value and given.get(key) is None}

    def idle_keys(self) -> dict[str, str]:
        return idle_if(self.normalize_reward != "auto", "normalize_reward is not auto", "return_size")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.frame_op is None and (self.frame_op_len or 1) > 1:
            raise key_error("frame_op_len", 'has no effect without frame_op. Set that to "concat" or "stack".')
        for key in (key for key in self.constraints if self.log_info[key] != "sum"):
            raise key_error(f"log_info.{key}", 'has a limit on its sum in env.constraints. Remove it, or write "sum".')
        if self.life_loss_info and not is_atari(self.name):
            raise key_error("life_loss_info", "applies to Atari games only. Remove it.")
        if is_atari(self.name) and self.kwargs.get("frameskip", 1) != 1:
            raise key_error("kwargs", "frameskip is the lab's to apply, with max-pooling. Set env.frame_skip instead.")
        if isinstance(self.clip_reward, list) and self.clip_reward[0] > self.clip_reward[1]:
            raise key_error("clip_reward", "should be [low, high].")
        return self
