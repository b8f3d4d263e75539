"""How long PPO takes with a module of a user's, against a shipped net with the same arithmetic."""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lab
from benchmarks.pages import fill_section, markdown_table
from benchmarks.speed import WORKLOADS
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

SESSIONS, TURNS, TARGET = (1, 4, 16), 9, 1.2
STACKED = {"frame_op": "stack", "frame_op_len": 4}


class Case(NamedTuple):
    forward: Callable[..., Tensor]
    """From the observation and the layers."""
    layers: Callable[[tuple[int, ...]], list[nn.Module]]
    """From the observation's shape."""
    shipped: dict[str, Any]
    env: dict[str, Any] = {}


def mlp(*widths: int, **keys: Any) -> dict[str, Any]:
    return {"type": "MLPNet", "hid_layers": list(widths), "hid_layers_activation": "relu", **keys}


def between(layer: Callable[[], nn.Module], **keys: Any) -> Case:
    """Two linear layers, each followed by this layer and an activation."""
    return Case(
        lambda x, a, m, b, n: n(b(m(a(x)).relu())).relu(),
        lambda shape: [nn.Linear(shape[0], 64), layer(), nn.Linear(64, 64), layer()],
        mlp(64, 64, **keys),
    )


def over_frames(forward: Callable[..., Tensor], layer: Callable[[], nn.Module], shipped: dict[str, Any]) -> Case:
    """A linear layer on each of four frames, then this layer."""
    return Case(
        lambda x, a, m: forward(a(x).relu(), m), lambda shape: [nn.Linear(shape[1], 32), layer()], shipped, STACKED
    )


def recurrent(kind: str) -> dict[str, Any]:
    return {
        "type": "RecurrentNet",
        "cell_type": kind,
        "seq_len": 4,
        "fc_hid_layers": [32],
        "rnn_hidden_size": 32,
        "hid_layers_activation": "relu",
    }


def stepped(x: Tensor, cell: nn.Module) -> Tensor:
    state: Any = None
    for step in x.unbind(1):
        state = cell(step, state)
    return state[0] if isinstance(state, tuple) else state


def attended(x: Tensor, layers: Any) -> Tensor:
    parts = layers[0](x).view(len(x), 4, 3, 2, 16).permute(2, 0, 3, 1, 4)
    return layers[1](F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)).mean(1)


def convolutions(*pooling: nn.Module, size: int) -> Case:
    return Case(
        lambda x, images, a: a(images(x).flatten(1)).relu(),
        lambda shape: [
            nn.Sequential(nn.Conv2d(shape[0], 16, 3, 1, 1), nn.ReLU(), *pooling),
            nn.Linear(size, 64 * 1600 // size),
        ],
        {"type": "ConvNet", "conv_hid_layers": [[16, 3, 1, 1]], "fc_hid_layers": [64], "hid_layers_activation": "relu"},
        {"name": "lab.env.catch:Catch", "image_downsize": [10, 10]},
    )


CASES = {
    "Residual block": Case(
        lambda x, a, b: (y := a(x).relu()) + b(y).relu(),
        lambda shape: [nn.Linear(shape[0], 64), nn.Linear(64, 64)],
        mlp(64, 64),
    ),
    "Gated block": Case(
        lambda x, a, b, c: F.silu(b(y := F.silu(a(x)))) * c(y),
        lambda shape: [nn.Linear(shape[0], 64), nn.Linear(64, 64), nn.Linear(64, 64)],
        mlp(64, 64, 64, hid_layers_activation="silu"),
    ),
    "GELU": between(nn.Identity, hid_layers_activation="gelu")._replace(
        forward=lambda x, a, _, b, __: F.gelu(b(F.gelu(a(x))))
    ),
    "RMSNorm": between(lambda: nn.RMSNorm(64), layer_norm=True),
    "LayerNorm": between(lambda: nn.LayerNorm(64), layer_norm=True),
    "GroupNorm": between(lambda: nn.GroupNorm(4, 64), layer_norm=True),
    "BatchNorm1d": between(lambda: nn.BatchNorm1d(64), batch_norm=True),
    "Dropout": between(lambda: nn.Dropout(0.1)),
    "Embedding": Case(
        lambda x, a, table, b: b((a(x) + table(x.argmax(1))).relu()).relu(),
        lambda shape: [nn.Linear(shape[0], 64), nn.Embedding(shape[0], 64), nn.Linear(64, 64)],
        mlp(64, 64),
    ),
    "GRUCell": over_frames(stepped, lambda: nn.GRUCell(32, 32), recurrent("GRU")),
    "LSTMCell": over_frames(stepped, lambda: nn.LSTMCell(32, 32), recurrent("LSTM")),
    "GRU": over_frames(lambda x, m: m(x)[0][:, -1], lambda: nn.GRU(32, 32, batch_first=True), recurrent("GRU")),
    "LSTM": over_frames(lambda x, m: m(x)[0][:, -1], lambda: nn.LSTM(32, 32, batch_first=True), recurrent("LSTM")),
    "Conv2d": convolutions(size=1600),
    "Conv2d, MaxPool2d": convolutions(nn.MaxPool2d(2), size=400),
    # These are held against MLPs with as many multiply-adds.
    "MultiheadAttention": over_frames(
        lambda x, m: m(x, x, x)[0].mean(1), lambda: nn.MultiheadAttention(32, 2, batch_first=True), mlp(128, 128)
    ),
    "scaled_dot_product_attention": over_frames(
        attended, lambda: nn.ModuleList([nn.Linear(32, 96), nn.Linear(32, 32)]), mlp(128, 128)
    ),
    "TransformerEncoderLayer": over_frames(
        lambda x, m: m(x).mean(1),
        lambda: nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True),
        mlp(176, 176, layer_norm=True),
    ),
}


@lab.register
class CaseNet(nn.Module):
    class Options(lab.Options):
        case: str = ""

    def __init__(self, options: Options, inputs: lab.Inputs) -> None:
        super().__init__()
        self.function, self.layers = (
            CASES[options.case].forward,
            nn.ModuleList(CASES[options.case].layers(inputs.shape)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.layers)


def group_of(net: dict[str, Any], env: dict[str, Any], sessions: int) -> SessionGroup:
    raw = copy.deepcopy(WORKLOADS["ppo_cartpole"])
    raw["agent"]["net"] = {key: raw["agent"]["net"][key] for key in ("optim_spec", "shared", "clip_grad_val")} | net
    raw["env"] |= {key: value for key, value in env.items() if not (net.get("seq_len") and key in STACKED)}
    group = SessionGroup(spec := resolve(raw), spaces_of(spec), range(sessions), compiled=True)
    group.start()
    for _ in range(2):  # it compiles, and then tapes its loop
        seconds_of_a_round(group)
    return group


def seconds_of_a_round(group: SessionGroup) -> float:
    began, end = time.thread_time(), group.frame + group.agent.algorithm.horizon * group.spec.step_frames
    while group.frame < end:
        if group.step(end):
            list(group.report())
    return time.thread_time() - began


def ratio(name: str, sessions: int) -> float:
    case = CASES[name]
    own, shipped = (group_of(net, case.env, sessions) for net in ({"type": "CaseNet", "case": name}, case.shipped))
    return median(seconds_of_a_round(own) / seconds_of_a_round(shipped) for _ in range(TURNS))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {list(CASES)}")
    parser.add_argument("--save", action="store_true", help="write the table into docs/benchmarks.md")
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name in arguments.cases or CASES:
        ratios = [round(ratio(name, sessions), 2) for sessions in SESSIONS]
        keys = CASES[name].shipped
        shipped = ", ".join(
            key if x is True else str(x) for key, x in keys.items() if x != "relu" and type(x) is not int
        )
        rows.append([name, shipped, *(f"{x:.2f}" if x <= TARGET else f"{x:.2f}, missed" for x in ratios)])
        print(*rows[-1], sep="; ", flush=True)
    if arguments.save:
        fill_section("modules", markdown_table(["Module", "Against", "1 session", "4", "16"], rows))


if __name__ == "__main__":
    main()
