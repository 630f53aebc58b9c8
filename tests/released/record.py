"""Stores what a release writes, and what it offers, for test_released.py.

Run it once for each release, with that release installed:

    python tests/released/record.py tests/released/0.1.0
"""

import argparse
import json
from pathlib import Path

import interface
import specimens
import torch

import precise


def record(folder):
    folder.mkdir()
    torch.manual_seed(0)
    layers = specimens.layers()
    model = specimens.Forward(layers)
    inputs = torch.randn(3, 8).bfloat16(), torch.arange(3)

    torch.save(layers.state_dict(), folder / "state_dict.pt")
    lazy = precise.nn.LazySReLU(threshold=0.5, dim=-1)
    torch.save({"layers": layers, "lazy": lazy}, folder / "modules.pt")
    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, folder / "program.pt2")
    expected = {"inputs": inputs, "output": model(*inputs).detach(), "pins": precise.pinned(layers)}
    torch.save(expected, folder / "expected.pt")

    offered = {
        "signatures": {k: interface.parameters(v) for k, v in interface.callables().items()},
        "attributes": {k: interface.attributes(v) for k, v in interface.results().items()},
        "schemas": {k: str(v) for k, v in interface.schemas().items()},
    }
    for name, table in offered.items():
        rows = [f"  {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
    (folder / "torch_version.txt").write_text(f"{torch.__version__}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder, named after the release")
    record(parser.parse_args().folder)
