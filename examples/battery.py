"""A battery that trades electricity by the hour, and the rule that runs it today. See docs/applied.md."""

from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

CAPACITY_KWH, POWER_KW, EFFICIENCY, HOURS = 2000.0, 800.0, 0.95, 7 * 24
ROOM_C, TOO_HOT_C = 22.0, 40.0


def prices_of(year: int) -> np.ndarray:
    """In euros a megawatt-hour, for each hour of a year. These are made up; a real study would read a file."""
    random, hours = np.random.default_rng(year), np.arange(365 * 24)
    level = 95 + np.convolve(random.normal(size=len(hours)), 4 * 0.95 ** np.arange(99), "same")

    def bump(at: int, width: float) -> np.ndarray:
        return np.exp(-(((hours % 24 - at) / width) ** 2)) * random.uniform(0.4, 1.6, 365).repeat(24)

    return level - 25 * bump(3, 2.5) + 40 * bump(8, 1.5) - 45 * bump(13, 2) + 65 * bump(19, 1.8)


class Battery(gym.Env):
    """An episode is a week of one of the `years`. Power above 0 buys and charges. The reward is in euros."""

    metadata: ClassVar = {
        "observation_names": ["hour", "price (€/MWh)", "last day's mean price", "charge (kWh)", "temperature (°C)"],
        "action_names": ["power (kW)"],
    }

    def __init__(self, years: Sequence[int] = (2019, 2020, 2021)) -> None:
        self.years = [prices_of(year) for year in years]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))
        self.action_space = gym.spaces.Box(-POWER_KW, POWER_KW, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        year, day = self.np_random.integers([len(self.years), 356])
        self.prices = self.years[year][24 * day :][: 25 + HOURS]  # from the day before
        self.hour, self.charge, self.temperature = 0, 0.0, ROOM_C
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        power = min(max(float(action[0]), -self.charge * EFFICIENCY), (CAPACITY_KWH - self.charge) / EFFICIENCY)
        self.charge += power * EFFICIENCY if power > 0 else power / EFFICIENCY
        self.temperature += 14 * (power / POWER_KW) ** 2 - 0.2 * (self.temperature - ROOM_C)
        euros = -power / 1000 * self.prices[24 + self.hour]
        self.hour += 1
        return self._observe(), euros, False, self.hour == HOURS, {"hours_too_hot": self.temperature > TOO_HOT_C}

    def _observe(self) -> np.ndarray:
        usual = self.prices[self.hour :][:24].mean()
        return np.array([self.hour % 24, self.prices[24 + self.hour], usual, self.charge, self.temperature], np.float32)


def buy_low_sell_high(observation: np.ndarray) -> float:
    """Trades when the price is well off its mean, and eases off before the battery gets too hot."""
    _, price, usual, _, temperature = observation
    power = 550 if temperature < 35 else 400
    return power if price < usual - 10 else -power if price > usual + 10 else 0
