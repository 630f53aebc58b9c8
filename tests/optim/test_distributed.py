"""The optimizers under DDP, FSDP2 and torch.distributed.checkpoint, on two gloo ranks."""

import contextlib
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

import precise
from precise.optim import AdamW, compensate, load_wide_state_dict, wide_state_dict
from ranks import RANKS, assert_passes
from training import BF16, F32, assert_same, everything, saved, train, weights

MAKERS = {"AdamW": AdamW, "Adam": lambda params: compensate(torch.optim.Adam(params))}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def mesh():
    return init_device_mesh("cpu", (RANKS,))


def network(seed=0):
    """Its shards are uneven, and the last layer's are empty on one rank."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).bfloat16()


def start(make, sharded, seed=0):
    model = fully_shard(network(seed), mesh=mesh()) if sharded else network(seed)
    return model, make(model.parameters())


def fit(model, optimizer, steps, rank=0):
    """With one batch for all ranks, the mean of their gradients is exactly each one's."""
    for step in steps:
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + rank))
        model(x.bfloat16()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(model, optimizer):
    state = [wide_state_dict(model, optimizer), optimizer.state_dict()["state"]]
    return tree_map_only(DTensor, DTensor.full_tensor, state)


def assert_replicas_agree(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    assert_same(*values)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        yield folder[0]
        dist.barrier()


def save(model, optimizer, folder, options=None):
    states = get_state_dict(model, optimizer, options=options)
    dcp.save(dict(zip(["model", "optim"], states, strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder, options=None, **arguments):
    states = get_state_dict(model, optimizer, options=options)
    state = dict(zip(["model", "optim"], states, strict=True))
    dcp.load(state, checkpoint_id=folder, **arguments)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
        options=options,
    )


def ddp_replicas_stay_identical():
    for make in MAKERS.values():
        model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
        torch.manual_seed(dist.get_rank())
        optimizer = make(model.parameters())
        fit(model, optimizer, range(4), dist.get_rank())
        assert_replicas_agree(whole(model, optimizer))


def fsdp2_has_the_bits_of_one_process():
    for make in MAKERS.values():
        runs = start(make, sharded=True), start(make, sharded=False)
        torch.manual_seed(dist.get_rank())
        for run in runs:
            fit(*run, range(4))
        assert_same(whole(*runs[0]), whole(*runs[1]))


def two_ranks_save_and_two_or_one_resume():
    for make in MAKERS.values():
        unbroken = start(make, sharded=True)
        fit(*unbroken, range(2))
        with shared_folder() as folder:
            save(*unbroken, folder)
            fit(*unbroken, [2, 3])
            for sharded in True, False:
                resumed = start(make, sharded, seed=1)
                load(*resumed, folder, no_dist=not sharded)
                fit(*resumed, [2, 3])
                assert_same(whole(*resumed), whole(*unbroken))


def a_state_is_gathered_and_scattered():
    for make, broadcast in zip(MAKERS.values(), [True, False], strict=True):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        source, target = start(make, sharded=True), start(make, sharded=True, seed=1)
        fit(*source, range(2))
        model_state, state = get_state_dict(*source, options=options)
        set_state_dict(
            *target, model_state_dict=model_state, optim_state_dict=state, options=options
        )
        assert_same(whole(*target), whole(*source))
        with pytest.raises(ValueError, match=r"must be a DTensor .* but is a tensor"):
            target[1].load_state_dict(source[1].state_dict() | {"state": whole(*source)[1]})


def zero_redundancy_resumes():
    runs = []
    for _ in range(2):
        model = network()
        runs.append((model, ZeroRedundancyOptimizer(model.parameters(), AdamW, lr=1e-2)))
    fit(*runs[0], range(2))
    for rank in range(RANKS):
        runs[0][1].consolidate_state_dict(rank)
        if rank == dist.get_rank():
            states = saved([part.state_dict() for part in runs[0]])
    for part, state in zip(runs[1], states, strict=True):
        part.load_state_dict(state)
    for run in runs:
        fit(*run, [2, 3])
    assert_same(*(whole(model, optimizer.optim) for model, optimizer in runs))


def sharded_weights_go_there_and_back():
    for make in MAKERS.values():
        source, target = start(make, sharded=True), start(make, sharded=True, seed=1)
        fit(*source, range(2))
        load_wide_state_dict(*target, wide_state_dict(*source))
        assert_same(whole(*target)[0], whole(*source)[0])


def any_placement_and_partial_gradients():
    for make in (lambda params: AdamW(params, state_dtype=F32)), MAKERS["Adam"]:
        plain = weights([BF16] * 3 + [F32])
        places = Shard(1), Replicate(), None, Shard(0)
        model = nn.ParameterList(
            distribute_tensor(p.detach().clone(), mesh(), [place]) if place else p.detach().clone()
            for p, place in zip(plain, places, strict=True)
        )
        optimizers = make(model), make(plain)
        for param, twin in zip(model, plain, strict=True):
            twin.grad = twin.detach().sin()
            param.grad = param.detach().sin()
        model[1].grad = DTensor.from_local(plain[1].grad / RANKS, mesh(), [Partial()])
        version = model[0]._version
        for optimizer in optimizers:
            optimizer.step()
        assert_same(whole(model, optimizers[0]), whole(plain, optimizers[1]))
        assert model[0]._version > version


def the_ops_take_dtensors():
    torch.manual_seed(0)
    x, seed = torch.randn(5, 3), torch.tensor(1)
    sharded = distribute_tensor(x, mesh(), [Shard(0)])
    y = torch.ops.precise.stochastic_round(sharded, BF16, distribute_tensor(seed, mesh()))
    assert_same(y.full_tensor(), torch.ops.precise.stochastic_round(x, BF16, seed))

    tensors = [x.bfloat16(), x.cos(), x.short(), x.sin(), x.abs()]
    shards = [distribute_tensor(t.clone(), mesh(), [Shard(1)], src_data_rank=None) for t in tensors]
    one = torch.tensor(1.0)
    for lists, scalar in (tensors, one), (shards, distribute_tensor(one, mesh())):
        lists = [[tensor] for tensor in lists]
        torch.ops.precise.adamw_(
            *lists, [], [scalar], scalar, [0], [0], 0.9, 0.9, 0.1, 0.1, False, 0
        )
    assert_same(
        [shard.to_local() for shard in shards],
        [t.chunk(RANKS, 1)[dist.get_rank()] for t in tensors],
    )


def stochastic_round_keeps_shards_and_replicas():
    torch.manual_seed(dist.get_rank())
    x = torch.full([400], 1 + 2**-8)
    replicated = precise.stochastic_round(distribute_tensor(x, mesh()), BF16)
    assert_replicas_agree(replicated.to_local())

    leaf = distribute_tensor(x, mesh(), [Shard(0)]).requires_grad_()
    y = precise.stochastic_round(leaf, BF16)
    assert y.placements == (Shard(0),)
    assert not torch.equal(*y.full_tensor().chunk(RANKS))
    y.sum().backward()
    assert_same(leaf.grad.full_tensor(), torch.ones(400))

    partial = DTensor.from_local(x / RANKS, mesh(), [Partial()])
    assert set(precise.stochastic_round(partial, BF16).full_tensor().tolist()) == {1, 1 + 2**-7}


SCENARIOS = [
    ddp_replicas_stay_identical,
    fsdp2_has_the_bits_of_one_process,
    two_ranks_save_and_two_or_one_resume,
    a_state_is_gathered_and_scattered,
    zero_redundancy_resumes,
    sharded_weights_go_there_and_back,
    any_placement_and_partial_gradients,
    the_ops_take_dtensors,
    stochastic_round_keeps_shards_and_replicas,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(scenario):
    assert_passes(scenario)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("flatten", [False, True])
def test_a_checkpoint_loads_over_freshly_loaded_weights(make, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    source, target = start(make, sharded=False), start(make, sharded=False)
    train(*source, range(2))
    save(*source, tmp_path, options)
    load_wide_state_dict(*target, network(1).float().state_dict())
    load(*target, tmp_path, options)
    assert_same(everything(*target), everything(*source))


def test_a_checkpoint_is_not_narrowed_in_silence(tmp_path):
    source = start(lambda params: AdamW(params, state_dtype=F32), sharded=False)
    train(*source, range(2))
    save(*source, tmp_path)
    with pytest.raises(ValueError, match=r"saved with state_dtype=torch\.float32"):
        load(*start(AdamW, sharded=False), tmp_path)
