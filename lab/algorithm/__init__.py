"""One file for each algorithm, and the parts that they share. Importing this registers them."""

from lab.algorithm import acer, actor_critic, crossq, ddpg, dqn, ppo, reinforce, sac, sarsa, sil, td3, uniform

__all__ = ["acer", "actor_critic", "crossq", "ddpg", "dqn", "ppo", "reinforce", "sac", "sarsa", "sil", "td3", "uniform"]
