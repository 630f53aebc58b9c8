"""The three recipes, against exact arithmetic or closed forms."""

import math
from fractions import Fraction

import mpmath
import pytest
import torch

import precise
from examples import energy_shifts, phase_accumulator, timestep_embedding

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def printed_errors(main, capsys, **kwargs):
    """The errors without and with the recipe: the last number on the last two lines."""
    main(**kwargs)
    lines = capsys.readouterr().out.splitlines()[-2:]
    return [float(line.removesuffix(" eV").split()[-1]) for line in lines]


@pytest.mark.parametrize("timesteps", [[0, 1, 999], [0.5, 998.25]])
@pytest.mark.parametrize("compiled", [False, True])
def test_timestep_embedding_is_correctly_rounded(timesteps, compiled):
    module = timestep_embedding.TimestepEmbedding(32).to(BF16)
    if compiled:
        module = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        result = module(torch.tensor(timesteps), BF16)
    with mpmath.workdps(50):
        freqs = [mpmath.power(10000, -mpmath.mpf(i) / 16) for i in range(16)]
        exact = [[f(t * w) for f in (mpmath.cos, mpmath.sin) for w in freqs] for t in timesteps]
    with mpmath.workprec(8):  # bfloat16's significand; unary plus rounds to it.
        assert result.tolist() == [[float(+value) for value in row] for row in exact]


def test_timestep_embedding_script(capsys):
    naive, ours = printed_errors(timestep_embedding.main, capsys)
    assert naive > 1
    assert ours <= 0.002  # 2^-9, half a bfloat16 step below 1, as printed


def test_energy_is_the_exact_sum():
    torch.manual_seed(0)
    energies, species = torch.randn(200), torch.randint(4, (200,))
    total = energy_shifts.TotalEnergy(energy_shifts.SHIFTS).float()(energies, species)
    terms = energies.tolist() + [energy_shifts.SHIFTS[s] for s in species]
    # At most 400 additions, each within half an ulp of the total.
    assert total.item() == pytest.approx(math.fsum(terms), rel=200 * torch.finfo(F64).eps)


def test_training_on_forces_matches_plain_autograd():
    torch.manual_seed(0)
    positions, species = torch.rand(6, 3), torch.tensor([0, 0, 0, 1, 3, 3])
    model = energy_shifts.Potential().float()
    energy, forces = model(positions, species)
    (energy + forces.square().sum()).backward()
    assert model.total.shifts.grad.tolist() == [3, 1, 0, 2]

    # Shifts do not move atoms, so the network's gradients are those of the bare network.
    def bare(positions):
        return model.atom_energies(positions).sum()

    loss = bare(positions) + torch.func.grad(bare)(positions).square().sum()
    expected = torch.autograd.grad(loss, list(model.network.parameters()))
    torch.testing.assert_close([p.grad for p in model.network.parameters()], list(expected))


def test_energy_script(capsys):
    naive, ours = printed_errors(energy_shifts.main, capsys)
    # What remains is the float32 network's own error: a few ulps on each of 200 terms below 1.
    assert ours < 200 * 4 * torch.finfo(F32).eps < naive


@pytest.mark.parametrize("compiled", [False, True])
def test_phase_carries_over_blocks_and_casts(compiled):
    torch.manual_seed(0)
    frequency = 100 + 5000 * torch.rand(1, 600)
    oscillator = phase_accumulator.Oscillator(1)
    run = torch.compile(oscillator, fullgraph=True, backend="aot_eager") if compiled else oscillator
    blocks = []
    for block in frequency.split(200, dim=-1):
        blocks.append(run(block))
        oscillator.half()
    precise.check_pins(oscillator)

    phase, expected = Fraction(0), []
    for hertz in frequency[0].tolist():
        phase = (phase + Fraction(hertz) / 48000) % 1
        expected.append(math.sin(2 * math.pi * phase))
    # 600 additions of sums below 32 turns, then half a float32 step below 1.
    drift = 600 * 32 * torch.finfo(F64).eps
    assert oscillator.phase.item() == pytest.approx(float(phase), rel=0, abs=drift)
    audio = torch.cat(blocks, dim=-1)[0]
    assert audio.dtype == F32
    assert audio.tolist() == pytest.approx(expected, rel=0, abs=2**-25 + 2 * math.pi * drift)


def test_phase_script(capsys):
    naive, ours = printed_errors(phase_accumulator.main, capsys, seconds=10)
    assert ours < 2**-24 < naive / 1000
