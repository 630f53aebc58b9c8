"""The digits example and the MNIST benchmark, cut short."""

import json
import re

import pytest
import torch

from precise import _native


@pytest.mark.not_emulated
def test_digits_example(device, capsys):
    pytest.importorskip("sklearn")
    from examples import train_digits

    train_digits.main(["--epochs", "2", "--device", device])
    printed = capsys.readouterr().out
    assert f"{_native.module.instruction_set} in use" in printed
    assert f"{torch.get_num_threads()} threads" in printed
    rows = re.findall(r"SReLU +([\d.]+)% +[\d.]+ ms +[\d.]+ ms", printed)
    assert len(rows) == 2
    assert all(float(accuracy) > 85 for accuracy in rows)  # chance is 10


def test_mnist_benchmark(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlxtend")
    from benchmarks import mnist

    images, labels = mnist.load("cpu")
    assert images.shape == (5000, 1, 28, 28)
    assert len(labels[: mnist.HELD_OUT].unique()) == 10
    monkeypatch.setattr(mnist, "load", lambda device: (images[:420], labels[:420]))
    for name, value in {"HELD_OUT": 100, "BATCH": 16, "WARM_UP": 1}.items():
        monkeypatch.setattr(mnist, name, value)
    for part in "accuracy", "cost":
        mnist.main([part, "--seeds=1", "--epochs=1", "--steps=2", f"--out={tmp_path}"])

    results = json.loads((tmp_path / "mnist.json").read_text())["results"]
    assert all(percent > 25 for (percent,) in results["accuracy (%)"].values())  # chance is 10
    memory = results["peak memory (MiB)"]
    first_layer = 16 * 16 * 28 * 28 * 4 / 2**20
    assert [first_layer] < memory["precise SReLU"] < memory["eager SReLU"]
    assert (tmp_path / "mnist.png").read_bytes().startswith(b"\x89PNG")
    assert "| precise SReLU |" in capsys.readouterr().out
