"""One file for each algorithm, and the parts that they share. Importing this registers them."""

from lab.algorithm.acer import ACER
from lab.algorithm.actor_critic import A3C, ActorCritic
from lab.algorithm.bc import BC
from lab.algorithm.branching import BranchingDQN, BranchingSAC
from lab.algorithm.crossq import CrossQ, DiscreteCrossQ
from lab.algorithm.ddpg import DDPG
from lab.algorithm.discrete_sac import DiscreteSAC
from lab.algorithm.dqn import DQN, DoubleDQN, VanillaDQN
from lab.algorithm.ppo import PPO
from lab.algorithm.pqn import PQN
from lab.algorithm.qrdqn import QRDQN
from lab.algorithm.rainbow import Rainbow
from lab.algorithm.reinforce import Reinforce
from lab.algorithm.sac import SoftActorCritic
from lab.algorithm.sarsa import SARSA
from lab.algorithm.sil import PPOSIL, SIL
from lab.algorithm.stride import Stride
from lab.algorithm.td3 import TD3
from lab.algorithm.td3_bc import TD3BC
from lab.algorithm.tqc import TQC
from lab.algorithm.uniform import Random

A2C, DDQN, SAC = ActorCritic, DoubleDQN, SoftActorCritic
