"""Each way to reach an op for the first time. As a script, runs each in a process of its own.

The processes are forked from this one, which has imported torch but not precise.
"""

import os
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path

import torch

X = [-3.0, 0.5, 5.0]
Y = [-2.0, 0.5, 2.0]
SLOPES = [0.5, 1.0, 0.25]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("p", torch.tensor([-1.0, 1.0, 0.5, 0.25]))

    def forward(self, x):
        return torch.ops.precise.srelu(x, self.p[0], self.p[1], self.p[2], self.p[3])


def check(function, dtype=torch.float32):
    y = function(torch.tensor(X))
    assert (y.tolist(), y.dtype) == (Y, dtype)


def with_a_gradient(folder):
    x = torch.tensor(X, requires_grad=True)
    Model()(x).sum().backward()
    assert x.grad.tolist() == SLOPES


def in_inference_mode_under_autocast(folder):
    with torch.inference_mode(), torch.autocast("cpu"):
        check(Model(), torch.bfloat16)


def in_many_threads(folder):
    results, model = [], Model()

    def work():
        x = torch.tensor(X, requires_grad=True)
        for _ in range(20):
            results.append(torch.autograd.grad(model(x).sum(), x)[0].tolist())

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [SLOPES] * 160


def under_transforms(folder):
    assert torch.vmap(torch.func.grad(Model()))(torch.tensor(X)).tolist() == SLOPES


def on_the_meta_device(folder):
    assert Model().to("meta")(torch.empty(2, 3, device="meta")).shape == (2, 3)


def in_compile(folder):
    x = torch.tensor(X, requires_grad=True)
    torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True)(x).sum().backward()
    assert x.grad.tolist() == SLOPES


def in_export_under_autocast_without_grad(folder):
    with torch.inference_mode(), torch.autocast("cpu"):
        program = torch.export.export(Model(), (torch.tensor(X),))
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.precise.srelu.default)
    assert node.meta["val"].dtype == torch.bfloat16


def in_a_loaded_program(folder):
    import precise

    program = torch.export.load(folder / "model.pt2")
    plain = program.run_decompositions(precise.decompositions())
    assert "precise" not in plain.graph_module.code
    check(plain.module())
    check(program.module())


def in_a_loaded_script(folder):
    if (folder / "model.pt").exists():  # not every torch has TorchScript
        check(torch.jit.load(folder / "model.pt"))
    check(Model())


def after_an_interrupted_build(folder):
    from precise._build import choice

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    obtain, choice.obtain = choice.obtain, interrupt
    try:
        Model()(torch.tensor(X))
    except KeyboardInterrupt:
        choice.obtain = obtain
    check(Model())


CASES = [
    with_a_gradient,
    in_inference_mode_under_autocast,
    in_many_threads,
    under_transforms,
    on_the_meta_device,
    in_compile,
    in_export_under_autocast_without_grad,
    in_a_loaded_program,
    in_a_loaded_script,
    after_an_interrupted_build,
]


def run(case, folder, library):
    """With a `library`, a build takes a moment and gives that. Without, there is no compiler."""
    import precise
    from precise._build import cache

    def build(cuda, portable):
        builds.append(threading.Event().wait(0.1))
        return Path(library)

    builds = []
    if library:
        cache.build = build
    assert not precise._native.is_loaded()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        case(folder)
    ours = [str(warning.message) for warning in caught if "precise" in str(warning.message)]
    assert (len(builds), len(ours)) == ((1, 0) if library else (0, 1)), ours
    assert precise._native.is_loaded() == bool(library)


if __name__ == "__main__":
    import torch._dynamo
    import torch._export.serde.serialize

    for case in CASES:
        for library in sys.argv[2], None:
            if (child := os.fork()) == 0:
                signal.alarm(400)  # a deadlock must fail, and not hang
                try:
                    run(case, Path(sys.argv[1]), library)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            print(case.__name__, bool(library), os.waitpid(child, 0)[1], flush=True)
