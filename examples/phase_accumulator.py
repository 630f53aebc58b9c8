"""A streaming sine oscillator whose phase does not drift.

Phase is the running sum of frequency. In float32 the sum gains a rounding error with every block,
and in 16 bits it is useless. Here it is summed in float64, wrapped to one turn so that it never
grows, and carried between blocks in a pinned buffer. Keep the frequencies in float32: bfloat16
steps by 2 Hz around 440 Hz.

    python examples/phase_accumulator.py
"""

import math

import torch

import precise


class Oscillator(torch.nn.Module):
    def __init__(self, voices, sample_rate=48000):
        super().__init__()
        self.sample_rate = sample_rate
        self.register_buffer("phase", torch.zeros(voices, 1, dtype=torch.float64))  # in turns
        precise.pin(self, "phase")

    @precise.high_precision
    def forward(self, frequency):
        """The next block of audio, for a frequency in Hz at each of `[voices, samples]`."""
        phase = (self.phase + (frequency / self.sample_rate).cumsum(-1)) % 1
        self.phase = phase[:, -1:].detach().clone()
        return torch.sin(2 * math.pi * phase)


def main(seconds=600):
    frequency = torch.full((1, 4800), 440.1)
    ours = Oscillator(1).float()
    naive = precise.unpin(Oscillator(1)).float()
    for _ in range(10 * seconds):
        our_block = ours(frequency)
        naive_block = Oscillator.forward.__wrapped__(naive, frequency)  # without the decorator

    samples = 48000 * seconds - torch.arange(4799, -1, -1, dtype=torch.float64)
    exact = torch.sin(2 * math.pi * (frequency.double() * samples / 48000 % 1))
    for name, block in (("all in float32", naive_block), ("pin + high_precision", our_block)):
        print(f"{name:22} largest error after {seconds} s: {(block - exact).abs().max():.2g}")


if __name__ == "__main__":
    main()
