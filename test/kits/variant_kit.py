"""Algorithms with heads, distributions and nets of their own, written as a user would."""

import torch

import lab

ATOMS = 5


class Atoms(lab.Head):
    """Quantiles of the return, with a learned spread."""

    def __init__(self, *shape, **kind):
        super().__init__(*shape, ATOMS, **kind)
        self.spread = torch.nn.Parameter(torch.ones(ATOMS))

    def forward(self, outputs):
        return super().forward(outputs) * self.spread


def pinball(quantiles, targets):
    error = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)
    levels = ((torch.arange(ATOMS) + 0.5) / ATOMS).unsqueeze(-1)
    return (error * (levels - (error < 0).float())).mean((-1, -2))


@lab.register
class QuantileDQN(lab.OffPolicy):
    action_kinds, traceable = ("Discrete",), True

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.actor = setup.nets.actor(Atoms(self.actions.size, per_action=True))
        self.target = self.actor.target()

    def greedy(self, outputs):
        return outputs.mean(-1).argmax(-1)

    def act(self, outputs, random):
        return lab.ops.Categorical(outputs.mean(-1)).sample(random)

    def of(self, atoms, action):
        return atoms.gather(-2, action[..., None, None].expand(*action.shape, 1, ATOMS)).squeeze(-2)

    def update(self, batch):
        ahead = self.target(batch.next_obs)
        target = batch.reward.unsqueeze(-1) + batch.discount.unsqueeze(-1) * self.of(ahead, self.greedy(ahead))
        self.descend(loss := pinball(self.of(self.actor(batch.obs), batch.action), target), self.actor)
        return {"q_loss": loss}

    def values(self, obs):
        return self.actor(obs).mean(-1).amax(-1)


@lab.register
class TruncatedSAC(lab.SAC):
    """In the manner of TQC: three critics of quantiles, whose highest are dropped."""

    def build_critics(self):
        return self.setup.nets.critic(lab.Head(ATOMS, takes_action=True), copies=3)

    def q_target(self, batch, next_q, next_log_prob):
        kept = next_q.movedim(1, 2).flatten(2).sort(-1).values[..., :-3]
        soft = kept - (self.alpha * next_log_prob).unsqueeze(-1)
        return batch.reward.unsqueeze(-1) + batch.discount.unsqueeze(-1) * soft

    def q_loss(self, q, target):
        return pinball(q, target)

    def policy_loss(self, q, log_prob):
        return self.alpha * log_prob - q.mean((1, 3))


class Logistic(lab.ops.Distribution):
    def __init__(self, outputs):
        self.centre, self.log_scale = outputs[..., 0], outputs[..., 1] - 1

    def sample(self, random):
        return self.centre + self.log_scale.exp() * random.uniform(*self.centre.shape[1:]).logit(1e-6)

    def mode(self):
        return self.centre

    def log_prob(self, action):
        z = (action - self.centre) / self.log_scale.exp()
        return (-z - 2 * torch.nn.functional.softplus(-z) - self.log_scale).sum(-1)

    def entropy(self):
        return (self.log_scale + 2).sum(-1)


@lab.register
class LogisticPPO(lab.PPO):
    action_kinds = ("Box",)

    def policy_head(self):
        return lab.Head(self.actions.size, 2)

    def distribution(self, outputs):
        return Logistic(outputs)


@lab.register
class ModelDQN(lab.DQN):
    """Learns the reward and the discount on the side, with two heads and one of torch's optimisers."""

    def __init__(self, options, setup):
        super().__init__(options, setup)
        body, rule = {"type": "MLPNet", "hid_layers": [4]}, {"name": "Adagrad", "lr": 0.05}
        self.model = setup.nets.extra("model", lab.Head(), lab.Head(), optimizer=rule, body=body)

    def update(self, batch):
        reward, discount = self.model(batch.obs)
        self.descend(loss := (reward - batch.reward).square() + (discount - batch.discount).square(), self.model)
        self.log(model_loss=loss)
        return super().update(batch)
