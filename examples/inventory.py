"""An inventory env: order stock each day against seasonal demand. See docs/metrics.md."""

from typing import Any

import gymnasium as gym
import numpy as np

import lab

DAYS, CAPACITY, LEAD_DAYS = 60, 60.0, 3
PRICE, UNIT_COST, HOLDING_COST = 2.0, 1.0, 0.03
DELIVERY_COSTS = (0.0, 3.0, 9.0)  # no order, by road in three days, by air overnight
HISTORIES = {"train": range(200), "test": range(200, 300)}
"""The seeds of past demand. A real study would read these from a file."""


@lab.register
class Inventory(gym.Env):
    """The action is how to order, and how much. Demand that finds no stock is lost."""

    def __init__(self, split: str = "train") -> None:
        self.histories, self.volatility = HISTORIES[split], 0.4
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (LEAD_DAYS + 3,))
        self.action_space = gym.spaces.Dict({"delivery": gym.spaces.Discrete(3), "amount": gym.spaces.Box(0, 40, ())})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        past = np.random.default_rng(self.np_random.choice(self.histories))
        self.season = 2 * np.pi * (np.arange(DAYS + 1) / 30 + past.random())
        noise = np.exp(self.volatility * past.normal(size=DAYS + 1))
        self.demand = 8 * (1 + 0.5 * np.sin(self.season)) * noise
        self.day, self.stock, self.sold, self.on_the_way = 0, 30.0, 0.0, np.zeros(LEAD_DAYS)
        return self._observe(), self._mask()

    def step(self, action: dict[str, Any]) -> tuple[np.ndarray, float, bool, bool, dict]:
        delivery = int(action["delivery"])
        amount = float(action["amount"]) if delivery else 0.0
        self.on_the_way[0 if delivery == 2 else -1] += amount
        sales = min(self.stock, self.demand[self.day])
        self.stock = min(CAPACITY, self.stock - sales + self.on_the_way[0])
        self.on_the_way = np.append(self.on_the_way[1:], 0.0)
        self.day, self.sold = self.day + 1, self.sold + sales
        cost = UNIT_COST * amount + DELIVERY_COSTS[delivery] + HOLDING_COST * self.stock
        info = {"fill_rate": self.sold / self.demand[: self.day].sum(), "cost": cost, "stock": self.stock}
        return self._observe(), PRICE * sales - cost, False, self.day == DAYS, info | self._mask()

    def _observe(self) -> np.ndarray:
        goods, phase = np.append(self.on_the_way, self.stock) / CAPACITY, self.season[self.day]
        return np.append(goods, [np.sin(phase), np.cos(phase)]).astype(np.float32)

    def _mask(self) -> dict[str, Any]:
        has_room = self.stock + self.on_the_way.sum() < CAPACITY
        return {"action_mask": {"delivery": np.array([True, has_room, has_room])}}
