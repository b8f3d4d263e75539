"""The reference scores of Gymnasium's small envs: a uniformly random policy's mean return, and the env's threshold."""

import gymnasium as gym

ENVS = (
    *("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1", "FrozenLake-v1"),
    *("Taxi-v4", "LunarLander-v3", "LunarLanderContinuous-v3", "BipedalWalker-v3"),
)
EPISODES = 100


def random_return(name: str) -> float:
    env, total = gym.make(name), 0.0
    env.action_space.seed(0)
    for episode in range(EPISODES):
        env.reset(seed=episode)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, ended = total + float(reward), terminated or truncated
    return total / EPISODES


if __name__ == "__main__":
    for name in ENVS:
        print(f'"{name}": ({random_return(name):.4g}, {gym.spec(name).reward_threshold}),', flush=True)
