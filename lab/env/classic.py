"""Array versions of Gymnasium's classic-control envs. Each takes the same steps from the same seed."""

from collections.abc import Sequence

import numpy as np

from lab.core.registry import register
from lab.env.array import ArrayEnv

_Randoms = Sequence[np.random.Generator]
_Outcome = tuple[np.ndarray, np.ndarray]


def _clip(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.minimum(np.maximum(values, low), high)  # several times faster than np.clip on small arrays


def _wrap(angle: np.ndarray) -> np.ndarray:
    return (angle + np.pi) % (2 * np.pi) - np.pi


@register("CartPole-v1", "CartPole-v0")
class CartPole(ArrayEnv):
    """A pole of mass 0.1 and half-length 0.5 on a cart of mass 1 (Barto et al. 1983), in Euler steps of 0.02 s."""

    def start(self, random: np.random.Generator) -> np.ndarray:
        return random.uniform(-0.05, 0.05, 4)

    def advance(self, state: np.ndarray, action: np.ndarray, randoms: _Randoms) -> _Outcome:
        place, speed, angle, spin = state.T
        sin, cos = np.sin(angle), np.cos(angle)
        pull = (20.0 * action - 10 + 0.05 * (spin * spin) * sin) / 1.1
        spin_change = (9.8 * sin - cos * pull) / (0.5 * (4 / 3 - 0.1 * (cos * cos) / 1.1))
        place += 0.02 * speed
        speed += 0.02 * (pull - 0.05 * spin_change * cos / 1.1)
        angle += 0.02 * spin
        spin += 0.02 * spin_change
        return np.ones(len(state)), (np.abs(place) > 2.4) | (np.abs(angle) > 12 * 2 * np.pi / 360)


@register("Pendulum-v1")
class Pendulum(ArrayEnv):
    """A rod of mass 1 and length 1 under a gravity of 10, in steps of 0.05 s."""

    def start(self, random: np.random.Generator) -> np.ndarray:
        return random.uniform([-np.pi, -1], [np.pi, 1])

    def advance(self, state: np.ndarray, action: np.ndarray, randoms: _Randoms) -> _Outcome:
        (angle, spin), torque = state.T, action[:, 0]
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin[:] = _clip(spin + (15.0 * np.sin(angle) + 3.0 * torque) * 0.05, -8, 8)
        angle += spin * 0.05
        return -cost, np.zeros(len(state), np.bool_)

    def observe(self, state: np.ndarray) -> np.ndarray:
        angle, spin = state.T
        return np.stack([np.cos(angle), np.sin(angle), spin], 1)


@register("MountainCar-v0")
class MountainCar(ArrayEnv):
    """An underpowered car in a valley (Moore 1990)."""

    def start(self, random: np.random.Generator) -> np.ndarray:
        return np.array([random.uniform(-0.6, -0.4), 0.0])

    def advance(self, state: np.ndarray, action: np.ndarray, randoms: _Randoms) -> _Outcome:
        return np.full(len(state), -1.0), self.drive(state, (action - 1) * 0.001, goal=0.5)

    def drive(self, state: np.ndarray, push: np.ndarray, goal: float) -> np.ndarray:
        place, speed = state.T
        speed[:] = _clip(speed + (push - 0.0025 * np.cos(3 * place)), -0.07, 0.07)
        place[:] = _clip(place + speed, -1.2, 0.6)
        speed[(place == -1.2) & (speed < 0)] = 0
        return (place >= goal) & (speed >= 0)


@register("MountainCarContinuous-v0")
class MountainCarContinuous(MountainCar):
    """The same car with a throttle, which costs fuel."""

    def advance(self, state: np.ndarray, action: np.ndarray, randoms: _Randoms) -> _Outcome:
        throttle = action[:, 0].astype(np.float64)
        arrived = self.drive(state, throttle * 0.0015, goal=0.45)
        state[:] = state.astype(np.float32)  # Gymnasium keeps this env's state in single precision
        return 100.0 * arrived - 0.1 * throttle**2, arrived


@register("Acrobot-v1")
class Acrobot(ArrayEnv):
    """Two links of mass, length and inertia 1 (Sutton and Barto 1998), in one Runge-Kutta step of 0.2 s."""

    def start(self, random: np.random.Generator) -> np.ndarray:
        return random.uniform(-0.1, 0.1, 4).astype(np.float32).astype(np.float64)

    def advance(self, state: np.ndarray, action: np.ndarray, randoms: _Randoms) -> _Outcome:
        now, torque = state.T, action - 1.0
        first = self._slope(now, torque)
        second = self._slope(now + 0.1 * first, torque)
        third = self._slope(now + 0.1 * second, torque)
        now += 0.2 / 6 * (first + 2 * second + 2 * third + self._slope(now + 0.2 * third, torque))
        now[:2] = _wrap(now[:2])
        now[2], now[3] = _clip(now[2], -4 * np.pi, 4 * np.pi), _clip(now[3], -9 * np.pi, 9 * np.pi)
        above_bar = -np.cos(now[0]) - np.cos(now[0] + now[1]) > 1
        return above_bar - 1.0, above_bar

    def _slope(self, state: np.ndarray, torque: np.ndarray) -> np.ndarray:
        shoulder, elbow, shoulder_spin, elbow_spin = state
        cos, half_sin = np.cos(elbow), 0.5 * np.sin(elbow)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        outer_load = 4.9 * np.sin(shoulder + elbow)
        inner_load = 14.7 * np.sin(shoulder) + outer_load - half_sin * elbow_spin * (elbow_spin + 2 * shoulder_spin)
        share = coupling / inertia
        elbow_change = (torque + share * inner_load - half_sin * shoulder_spin**2 - outer_load) / (
            1.25 - share * coupling
        )
        return np.stack([shoulder_spin, elbow_spin, -(coupling * elbow_change + inner_load) / inertia, elbow_change])

    def observe(self, state: np.ndarray) -> np.ndarray:
        cos, sin = np.cos(state.T[:2]), np.sin(state.T[:2])
        return np.stack([cos[0], sin[0], cos[1], sin[1], *state.T[2:]], 1)
