"""Plans for machines that the tests do not have. torch is told of GPUs, and nothing runs on one."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch

import lab
from lab.search.placement import Node, Placement
from lab.spec.resolve import resolve
from lab.train import devices, resources
from lab.train.checks import check, spaces_of

WIDE = {"hid_layers": [256, 256]}


@pytest.fixture
def gpus(monkeypatch):
    def declare(count=2, capability=(8, 6), built=("sm_80", "sm_90"), memory=8e9):
        answers = {"is_available": True, "device_count": count, "get_arch_list": built, "get_device_name": "Old GPU"}
        answers |= {"get_device_capability": capability, "get_device_properties": SimpleNamespace(total_memory=memory)}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return declare


def spec(**net):
    return resolve(
        {"agent": {"algorithm": "PPO", "net": net}, "env": {"name": "CartPole-v1"}, "meta": {"compile": False}}
    )


@pytest.mark.parametrize(("net", "device"), [({}, "cpu"), ({"gpu": True}, "cuda"), (WIDE, "cuda")])
def test_auto_leaves_small_nets_on_the_cpu(gpus, net, device):
    gpus()
    assert check(spec(**net), cores=2)[1].device == device


def test_a_trial_spreads_its_sessions_over_the_gpus_with_repeatable_settings(gpus, monkeypatch):
    gpus()
    plan = check(spec(**WIDE), cores=8)[1]
    assert (plan.groups, plan.concurrent) == ([[0, 1], [2, 3]], 2)
    calls = []
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch._C, "_set_deterministic_algorithms", lambda on, warn_only: calls.append(on))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with torch.backends.cudnn.flags(benchmark=True):
        assert devices.claim("cuda", 3) == torch.device("cuda:1")
        cudnn = torch.backends.cudnn
        assert (cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32) == (True, False, False)
    assert calls == [True, torch.device("cuda:1")]


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((6, 1), ["sm_75"], False),
        ((12, 0), ["sm_90"], False),
        ((12, 0), ["compute_90"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_gives_way_to_the_cpu(gpus, capability, built, usable):
    gpus(1, capability, built)
    assert devices.usable_gpus() == usable
    if not usable:
        with pytest.warns(lab.SpecWarning, match="no kernels for Old GPU .*so this runs on the CPU"):
            assert check(spec(**WIDE))[1].device == "cpu"


def test_trials_share_a_gpu_only_as_far_as_its_memory_goes_and_small_nets_use_every_node(gpus):
    gpus(1, memory=80e9)  # the head's own, which says nothing of the workers'
    nodes = [Node(32, 1, 1e12, 8e9), Node(16, 0, 1e12)]
    wide, small = (Placement(one, {"": check(one)[0]}, nodes).reserve(100) for one in (spec(**WIDE), spec()))
    assert (wide.concurrent, wide.gpu, small.concurrent, small.gpu) == (4, 0.25, 48, 0)


def test_a_resume_keeps_its_groups_and_plans_the_rest_for_the_machine(gpus):
    on_gpu = {"groups": [[0, 1, 2, 3]], "device": "cuda", "threads": 1, "compiled": False}
    on_cpu = on_gpu | {"groups": [[0], [1], [2], [3]], "device": "cpu"}

    def resumed(earlier, cores, **net):
        plan = check(one := spec(**WIDE, **net), cores)[1].continuing(earlier, one, cores)
        assert plan.groups == earlier["groups"]
        return plan.device, plan.concurrent, plan.threads

    if not torch.cuda.is_available():
        assert (resumed(on_gpu, 8), resumed(on_cpu, 2)) == (("cpu", 1, 8), ("cpu", 2, 1))
    gpus(1)
    assert (resumed(on_cpu, 8), resumed(on_cpu, 8, gpu=True)) == (("cpu", 4, 1), ("cuda", 1, 1))


OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver"


@pytest.mark.parametrize(
    ("cuda", "visible", "warned", "raised", "message"),
    [
        (None, None, None, "", "built for the CPU alone .*install a CUDA build"),
        ("12.8", None, f"CUDA initialization: {OLD_DRIVER}", "", r"driver is too old .* CUDA 12\.8 .update the driver"),
        ("12.8", None, None, OLD_DRIVER, r"driver is too old .* CUDA 12\.8 .update the driver"),
        ("12.8", None, None, "Found no NVIDIA driver on your system.", "no NVIDIA driver .*install its driver"),
        ("12.8", None, None, "Error 803: system has unsupported display driver", "does not start .Error 803"),
        ("12.8", "7", None, "No CUDA GPUs are available", "no GPU among CUDA_VISIBLE_DEVICES='7'"),
        ("12.8", "", None, "No CUDA GPUs are available", "CUDA_VISIBLE_DEVICES='' hides every GPU"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named_with_its_cause(cuda, visible, warned, raised, message, monkeypatch):
    def init():
        raise RuntimeError(raised)

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warned and warnings.warn(warned, stacklevel=1)))
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for gpu in (True, "auto"):
        with warnings.catch_warnings(record=True, action="always") as said:
            assert check(spec(gpu=gpu, **WIDE))[1].device == "cpu"
        told = [one for one in said if re.search(f"agent.net.gpu: .*{message}.* runs on the CPU", str(one.message))]
        assert len(told) == (gpu is True or visible != "")  # nobody is told of a GPU that they hid


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": "3000", "slurm/job_7/step_0/memory.max": "max", "slurm/cpu.max": "150 100"},
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "3000",
                "cpu/job/cpu.cfs_quota_us": "9",
                "cpu/job/cpu.cfs_period_us": "9",
            },
        ),
    ],
)
def test_the_limits_of_the_processs_own_cgroup_count(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "own")
    assert (resources.usable_cores(), resources.usable_memory()) == (1, 3000)


def batchy(rows, gpu=True, **meta):
    """A session's update holds three layers of 8 kB for each row of its batch."""
    agent = {"algorithm": "DQN", "memory": {"batch_size": rows}, "net": {"hid_layers": [2048], "gpu": gpu}}
    return resolve({"agent": agent, "env": {"name": "CartPole-v1"}, "meta": {"compile": False} | meta})


def test_train_plans_a_gpus_memory_by_the_batch(gpus):
    gpus(1, memory=4e9)  # which leaves 1.9 GB for tensors
    small, large = (check(batchy(rows))[1] for rows in (64, 2**14))
    assert (small.groups, large.groups, large.concurrent) == ([[0, 1, 2, 3]], [[0, 1], [2, 3]], 1)
    with pytest.raises(lab.SpecError, match=r"agent.memory.batch_size: one session needs 2\.\d GB, and the GPU can"):
        check(batchy(2**16))
    with pytest.warns(lab.SpecWarning, match="the GPU can give 1.9 GB, so this runs on the CPU"):
        assert check(batchy(2**16, "auto", max_session=128))[1].device == "cpu"


def test_a_search_plans_a_gpus_memory_by_the_batch():
    def planned(rows, nodes):
        one = batchy(rows, search_pack=16)
        placement = Placement(one, {"": spaces_of(one)}, nodes)
        return placement.pack_size, placement.reserve(100)[1:3]

    nodes = [Node(32, 1, 1e12, 16e9)]
    assert (planned(64, nodes), planned(2**15, nodes)) == ((16, (0.125, 8)), (2, (0.5, 2)))
    with pytest.raises(lab.SpecError, match=r"batch_size: one session needs .* the smallest GPU can give 1\.9 GB"):
        planned(2**17, [*nodes, Node(8, 1, 1e12, 4e9)])


def test_packs_are_kept_off_nodes_that_are_too_small_for_a_session():
    one, head, worker = batchy(2**15, gpu=False), Node(4, 0, 4e8), Node(2, 0, 64e9)
    reservation = Placement(one, {"": spaces_of(one)}, [head, worker]).reserve(100)
    assert (reservation.concurrent, reservation.slots([head]), reservation.slots([worker] * 3)) == (2, 0, 6)
    assert 4e8 < reservation.bundle["memory"] < 1e9
    with pytest.raises(lab.SpecError, match=r"batch_size: one session needs 0\.\d GB, and .* 2 nodes has is 0\.4 GB"):
        Placement(one, {"": spaces_of(one)}, [head, head])
