"""Modules as users write them. Each maps `[B, T, W]` to the same shape, and `Around` makes a net of one."""

import torch
from torch import nn
from torch.nn import functional as F

import lab

T, W = 4, 8


class Uses(nn.Module):
    """`function(x, *parts)`, where a part is a module, a parameter or else a buffer."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.count = function, len(parts)
        for index, part in enumerate(parts):
            plain = isinstance(part, nn.Module | nn.Parameter)
            (self.__setattr__ if plain else self.register_buffer)(f"part{index}", part)

    def forward(self, x):
        return self.function(x, *(getattr(self, f"part{index}") for index in range(self.count)))


class Sign(torch.autograd.Function):
    """vmap has no rule for it."""

    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(W))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))
        return x - self.mean


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.waves = torch.randn(W, W)  # not a buffer

    def forward(self, x):
        return (x @ self.waves).sin()


class Keeping(nn.Module):
    def forward(self, x):
        self.last = x.detach()
        return x


class Aliasing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(W))
        self.listed = [self.weight]

    def forward(self, x):
        return x * self.listed[0]


def stepped(x, cell):
    state, outputs = None, []
    for step in x.unbind(1):
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs, 1)


def heads(x):
    return x.view(x.shape[0], T, 2, -1).transpose(1, 2)


def attended(x, linear, **options):
    return F.scaled_dot_product_attention(*map(heads, linear(x).chunk(3, -1)), **options).transpose(1, 2).flatten(2)


def as_image(*layers):
    return Uses(
        lambda x, net: x + net(x.view(-1, 1, T, W)).view(x.shape[0], -1).mean(1)[:, None, None], nn.Sequential(*layers)
    )


def across(norm):
    return Uses(lambda x, layer: layer(x.mT).mT, norm)


def linear(outputs=W, **options):
    return nn.Linear(W, outputs, **options)


def transformer(**options):
    layer = nn.TransformerEncoderLayer(W, 2, 16, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def causal():
    return nn.Transformer.generate_square_subsequent_mask(T)


def first(x, layer):
    return layer(x)[0]


BATCHED = {
    "residual": lambda: Uses(lambda x, a, b: x + b(F.gelu(a(x))), linear(), linear()),
    "gated": lambda: Uses(lambda x, a, b: F.silu(a(x)) * F.glu(b(x)), linear(bias=False), linear(2 * W)),
    "activations": lambda: nn.Sequential(
        nn.Mish(), nn.PReLU(T), nn.GELU("tanh"), nn.Hardswish(), nn.ReLU6(), nn.CELU()
    ),
    "RMSNorm": lambda: nn.RMSNorm(W),
    "LayerNorm": lambda: nn.Sequential(nn.LayerNorm(W), nn.LayerNorm([T, W], bias=False)),
    "GroupNorm": lambda: across(nn.GroupNorm(2, W)),
    "BatchNorm": lambda: across(nn.BatchNorm1d(W)),
    "InstanceNorm": lambda: nn.InstanceNorm1d(T, affine=True),
    "normalize": lambda: Uses(lambda x: F.normalize(x, dim=-1) + x.std(-1, True, True) + x.logsumexp(1, True)),
    "MultiheadAttention": lambda: Uses(lambda x, m: m(x, x, x)[0], nn.MultiheadAttention(W, 2, batch_first=True)),
    "SDPA": lambda: Uses(lambda x, a: attended(x, a, is_causal=True), linear(3 * W)),
    "transformer": lambda: transformer(dropout=0.0, activation="gelu", norm_first=True),
    "masked transformer": lambda: Uses(lambda x, net, mask: net(x, mask), transformer(dropout=0.0), causal()),
    "GRUCell": lambda: Uses(stepped, nn.GRUCell(W, W)),
    "LSTMCell": lambda: Uses(stepped, nn.LSTMCell(W, W, bias=False)),
    "GRU": lambda: Uses(first, nn.GRU(W, W // 2, 2, batch_first=True, bidirectional=True)),
    "LSTM": lambda: Uses(first, nn.LSTM(W, 11, 2, batch_first=True, proj_size=W)),
    "RNN": lambda: Uses(lambda x, m: x + m(x.transpose(0, 1))[1][0, :, None], nn.RNN(W, W, nonlinearity="relu")),
    "Conv1d": lambda: nn.Conv1d(T, T, 3, padding="same", dilation=2, groups=2),
    "Conv2d": lambda: as_image(
        nn.Conv2d(1, 3, (2, 3), (1, 2), 1, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 2, 1)
    ),
    "pooling": lambda: as_image(
        nn.Conv2d(1, 3, 1), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2, padding=1), nn.AdaptiveAvgPool2d(1)
    ),
    "pooling in time": lambda: Uses(lambda x: F.max_pool1d(x, 3, 1, 1) + F.avg_pool1d(x, 3, 1, padding=1)),
    "embedding": lambda: Uses(
        lambda x, a, b: x + a(torch.arange(T, device=x.device)) + b(x.argmax(-1)),
        nn.Embedding(T, W),
        nn.Embedding(W, W, 1),
    ),
    "indexing": lambda: Uses(lambda x: x.flip(1) + x[:, [0, -1, 2, 2]] + x[:, :1].repeat(1, T, 1) + x.cumsum(1)),
    "einsum": lambda: Uses(lambda x, w: torch.einsum("btw,twv->btv", x, w), nn.Parameter(torch.randn(T, W, W) / 3)),
    "shared weights": lambda: nn.Sequential(*[linear(), nn.Tanh()] * 2),
    "listed parameter": Aliasing,
    "assigned buffer": Averaging,
}
DRAWING = {
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.Dropout1d(0.2), nn.AlphaDropout(0.1)),
    "noise": lambda: Uses(lambda x: x + 0.1 * torch.randn_like(x) + torch.rand(W) + torch.empty(W).normal_(0, 0.1)),
    "rsample": lambda: Uses(lambda x: torch.distributions.Normal(x, x.sigmoid()).rsample()),
    "gumbel": lambda: Uses(lambda x: F.gumbel_softmax(x)),
    "dropping transformer": transformer,
}
LOOPED = {
    "custom gradient": lambda: Uses(lambda x, a: F.dropout(Sign.apply(a(x)), 0.2, a.training), linear()),
    "hard gumbel": lambda: Uses(lambda x: F.gumbel_softmax(x, hard=True)),
    "plain tensor": Fourier,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
}
UNCOMPILED = {
    "branch": lambda: Uses(lambda x: x + torch.randn_like(x) if x.sum() > 0 else x),
    "poisson": lambda: Uses(lambda x: x + torch.poisson(x.detach().abs())),
}
OTHERS = {
    "kept output": Keeping,
    "sorting": lambda: Uses(lambda x: x.double().sort(1)[0].float()),  # the kernels sort only float32
    "normal mean": lambda: Uses(lambda x: torch.distributions.Normal(x, x.sigmoid()).mean),
}
MODULES = BATCHED | DRAWING | LOOPED | UNCOMPILED | OTHERS


@lab.register
class Around(nn.Module):
    class Options(lab.Options):
        modules: list[str] = []

    def __init__(self, options, inputs):
        super().__init__()
        self.entry = nn.Linear(inputs.shape[-1], W)
        self.inner = nn.Sequential(*(MODULES[name]() for name in options.modules))

    def forward(self, x):
        return self.inner(self.entry(x)).flatten(1)
