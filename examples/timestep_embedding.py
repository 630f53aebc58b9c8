"""A sinusoidal timestep embedding that stays right in a bfloat16 diffusion model.

Two things go wrong in bfloat16. The frequencies are rounded, and so are the angles: near 1000
radians, neighbouring bfloat16 numbers are 4 radians apart. `pin` fixes the first and
`high_precision` the second. Keep the timesteps themselves in float32 or as integers.

    python examples/timestep_embedding.py
"""

import torch

import precise


class TimestepEmbedding(torch.nn.Module):
    def __init__(self, dim, max_period=10000.0):
        super().__init__()
        exponents = torch.arange(dim // 2, dtype=torch.float64) / (dim // 2)
        self.register_buffer("freqs", max_period**-exponents, persistent=False)
        precise.pin(self, "freqs")

    def forward(self, timesteps, dtype):
        # The result should have the model's dtype, not the timesteps', so name it.
        return precise.high_precision(self.embed, out_dtype=dtype)(timesteps)

    def embed(self, timesteps):
        angles = timesteps[..., None] * self.freqs
        return torch.cat([angles.cos(), angles.sin()], dim=-1)


def main():
    timesteps = torch.arange(1000)
    exact = TimestepEmbedding(256).embed(timesteps)
    naive = precise.unpin(TimestepEmbedding(256)).bfloat16().embed(timesteps)
    ours = TimestepEmbedding(256).bfloat16()(timesteps, torch.bfloat16)
    for name, result in (("all in bfloat16", naive), ("pin + high_precision", ours)):
        print(f"{name:22} largest error {(result - exact).abs().max():.2g}")


if __name__ == "__main__":
    main()
