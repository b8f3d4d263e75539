"""An algorithm: soft Q-learning for discrete actions. Every tensor leads with the session axis."""

import torch
from torch import Tensor

import lab


@lab.register
class SoftQ(lab.OffPolicy):
    """Acts by softmax(Q / temperature), and learns towards r + γ times the soft maximum of the next Q values."""

    class Options(lab.OffPolicy.Options):
        temperature_spec: lab.Schedule = lab.Schedule(start_val=0.2, end_val=0.01)
        """How soft the policy and the maximum are. It must stay above 0."""

    action_kinds = ("Discrete",)
    traceable = True

    def __init__(self, options: Options, setup: lab.Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("q")  # [sessions, batch, actions]
        self.target = self.actor.target()  # OffPolicy keeps it following

    def act(self, outputs: Tensor, random: lab.Streams) -> Tensor:
        return self.actions.distribution(outputs / self.scheduled["temperature"]).sample(random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def update(self, batch: lab.Sample) -> dict[str, Tensor]:
        with torch.no_grad():
            target = batch.reward + batch.discount * self.soft_maximum(self.target(batch.next_obs))
        q = self.actor(batch.obs).gather(-1, batch.action.unsqueeze(-1)).squeeze(-1)
        loss = batch.weighted(self.setup.net.loss_spec(q, target))  # [sessions, batch]: never reduce it yourself
        self.descend(loss, self.actor)
        return {"q_loss": loss, "q": q, "td_error": (target - q.detach()).abs()}

    def values(self, obs: Tensor) -> Tensor:
        """For `lab.testing.check_probes`."""
        return self.soft_maximum(self.actor(obs))

    def soft_maximum(self, q: Tensor) -> Tensor:
        temperature = self.scheduled["temperature"]
        return temperature * (q / temperature).logsumexp(-1)
