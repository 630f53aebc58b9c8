"""Per-species energy shifts, summed in float64 on top of a float32 interatomic potential.

A total energy is a huge constant per atom plus a small learnt part, and only the small part
differs between conformations. Near 2e5 eV, float32 steps by 16 meV. Training on forces
differentiates the energy twice, which `high_precision` supports.

    python examples/energy_shifts.py
"""

import torch

import precise

# Roughly the energies of isolated H, C, N and O atoms, in eV.
SHIFTS = [-13.61, -1029.86, -1485.30, -2042.61]


class TotalEnergy(torch.nn.Module):
    def __init__(self, shifts):
        super().__init__()
        self.shifts = torch.nn.Parameter(torch.tensor(shifts, dtype=torch.float64))
        precise.pin(self, "shifts")

    # Rounding the total back to float32 would undo the work, so it stays float64.
    @precise.high_precision(out_dtype=torch.float64)
    def forward(self, atom_energies, species):
        return (atom_energies + self.shifts[species]).sum(-1)


class Potential(torch.nn.Module):
    """A toy: each atom's energy is a small network of its neighbour densities."""

    def __init__(self):
        super().__init__()
        self.register_buffer("widths", torch.tensor([0.25, 0.5, 1.0, 2.0]))
        self.network = torch.nn.Sequential(
            torch.nn.Linear(4, 16), torch.nn.SiLU(), torch.nn.Linear(16, 1)
        )
        self.total = TotalEnergy(SHIFTS)

    def atom_energies(self, positions):
        squared = (positions[:, None] - positions).square().sum(-1, keepdim=True)
        return self.network(torch.exp(-squared * self.widths).sum(1)).squeeze(-1)

    def forward(self, positions, species):
        """The total energy and the forces, both differentiable by the parameters."""
        positions = positions.detach().requires_grad_()
        energy = self.total(self.atom_energies(positions), species)
        (gradient,) = torch.autograd.grad(energy, positions, create_graph=True)
        return energy, -gradient


def main():
    torch.manual_seed(0)
    positions, species = 12 * torch.rand(200, 3), torch.randint(4, (200,))
    model = Potential().float()
    energy, forces = model(positions, species)
    forces.square().mean().backward()

    naive = (model.atom_energies(positions) + model.total.shifts.float()[species]).sum()
    gradient = model.network[0].weight.grad
    exact, _ = model.double()(positions.double(), species)
    print(f"total energy {exact:.6f} eV; force-loss gradient norm {gradient.norm():.3g}")
    for name, result in (("all in float32", naive), ("pin + high_precision", energy)):
        print(f"{name:22} error {abs(result - exact):.2g} eV")


if __name__ == "__main__":
    main()
