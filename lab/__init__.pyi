# The public API. Type checkers take a name in a stub as exported only if it is written `name as name`.

from . import ops as ops, testing as testing
from .algorithm import (
    A2C as A2C,
    A3C as A3C,
    ACER as ACER,
    BC as BC,
    DDPG as DDPG,
    DDQN as DDQN,
    DQN as DQN,
    PPO as PPO,
    PPOSIL as PPOSIL,
    PQN as PQN,
    QRDQN as QRDQN,
    SAC as SAC,
    SARSA as SARSA,
    Stride as Stride,
    SIL as SIL,
    TD3 as TD3,
    TD3BC as TD3BC,
    TQC as TQC,
    ActorCritic as ActorCritic,
    CrossQ as CrossQ,
    DiscreteCrossQ as DiscreteCrossQ,
    DiscreteSAC as DiscreteSAC,
    DoubleDQN as DoubleDQN,
    Rainbow as Rainbow,
    Random as Random,
    Reinforce as Reinforce,
    SoftActorCritic as SoftActorCritic,
    VanillaDQN as VanillaDQN,
)
from .algorithm.base import Algorithm as Algorithm
from .algorithm.off_policy import OffPolicy as OffPolicy
from .algorithm.on_policy import OnPolicy as OnPolicy
from .algorithm.policy_value import Experience as Experience
from .algorithm.setup import Setup as Setup
from .api import (
    check as check,
    clean as clean,
    enjoy as enjoy,
    evaluate as evaluate,
    export as export,
    list_components as list_components,
    load_policy as load_policy,
    load_spec as load_spec,
    record as record,
    resume as resume,
    run as run,
    stop as stop,
    write_report as write_report,
)
from .cli.doctor import doctor as doctor
from .core.errors import (
    Interrupted as Interrupted,
    RunError as RunError,
    SpecError as SpecError,
    SpecWarning as SpecWarning,
)
from .core.options import (
    Count as Count,
    Fraction as Fraction,
    NonNegative as NonNegative,
    Options as Options,
    PerRow as PerRow,
    Positive as Positive,
    PositiveCount as PositiveCount,
    Real as Real,
    idle_if as idle_if,
)
from .core.registry import register as register
from .env.array import ArrayEnv as ArrayEnv
from .env.curriculum import Progress as Progress
from .memory.base import Memory as Memory, MemorySetup as MemorySetup, Sample as Sample, Transition as Transition
from .memory.rollout import Rollout as Rollout
from .net.base import Inputs as Inputs, Net as Net
from .net.heads import Head as Head
from .net.network import Network as Network
from .net.options import CriticOptions as CriticOptions, PolicyHeadOptions as PolicyHeadOptions
from .net.torch_optimizer import OptimizerSpec as OptimizerSpec
from .ops.schedules import Schedule as Schedule
from .ops.streams import Streams as Streams, Tensor as Tensor
from .policy.policy import Policy as Policy
from .report.comparison import Comparison as Comparison, compare as compare
from .report.run import Run as Run, load_run as load_run
from .results.inventory import list_runs as list_runs
from .store.logs import Report as Report
from .track.base import Tracker as Tracker
