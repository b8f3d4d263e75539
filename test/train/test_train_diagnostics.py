import re

import pytest
from group_kit import advance, hasty, start

from lab.train.diagnostics import diagnosing


def test_dev_gives_each_layers_gradient_norm_and_they_add_up_to_the_nets():
    group, said = start(hasty("PPO") | {"training_epoch": 1}, sessions=1, net={"hid_layers": [4, 4]}), []
    with diagnosing(group, said.append):
        advance(group, 8)
    actor = said[-1][said[-1].index("actor:") : said[-1].index("critic:")]
    whole, *layers = map(float, re.findall(r"median ([\d.e-]+)", actor))
    assert len(layers) == 6
    assert sum(norm**2 for norm in layers) ** 0.5 == pytest.approx(whole, rel=0.02)
