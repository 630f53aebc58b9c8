import pytest
import torch

from ops import test_srelu

pytestmark = pytest.mark.emulator


def test_new_tensors_start_as_nan():
    assert torch.empty(3).isnan().all()
    assert torch.empty_like(torch.ones(3, dtype=torch.bfloat16)).isnan().all()
    assert torch.empty_strided((2, 2), (1, 2), dtype=torch.float64).isnan().all()


def test_bits_that_depend_on_the_order_are_refused(emulator):
    class Racy:
        results = iter([0.0, -0.0])

        def redispatch(self, keys):
            return torch.tensor(next(self.results))

    with pytest.raises(AssertionError, match="other bits in reverse order"):
        emulator.run(Racy())


@pytest.mark.parametrize(
    "tuning",
    [
        {"target_blocks": 1},  # the long loops that only large inputs get by default
        {"target_blocks": 1, "max_packs_per_thread": 99, "min_tile_packs": 1},
        {"max_packs_per_thread": 1, "min_tile_packs": 999},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", test_srelu.LAYOUTS)
def test_any_tuning_is_right(emulator, layout, dtype, tuning):
    emulator.module.set_cuda_tuning(**tuning)
    try:
        test_srelu.test_matches_the_oracle("cpu", dtype, layout)
    finally:
        emulator.module.set_cuda_tuning()


def test_every_kernel_variant_has_run(emulator):
    """Counts what the rest of the run has launched, so it needs tests/ops to have gone before."""
    kernels = emulator.kernels()
    families = {name.partition("<")[0] for name in kernels}
    assert len(families) == 7, families
    # A kernel exists only if a launcher names it. These have a wide and a lane-by-lane form.
    two_forms = ("cast_kernel", "srelu_planes_kernel", "srelu_columns_kernel")
    missing = {
        name: forms
        for name, forms in kernels.items()
        if len(forms) != 1 + name.startswith(two_forms)
    }
    assert not missing
