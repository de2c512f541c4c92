import jax
import jax.numpy as jnp
import pytest

from meshfit.cluster.hardware import is_out_of_memory, peak_flops

# Tensor cores' multiply-adds per clock in each multiprocessor, multiprocessors, and gigahertz.
ARITHMETIC = {
    "Tesla T4": (512, 40, 1.59),
    "NVIDIA GeForce RTX 4090": (256, 128, 2.52),
    "NVIDIA A100-SXM4-40GB": (1024, 108, 1.41),
    "NVIDIA A10": (512, 72, 1.695),
    "NVIDIA A100-SXM4-80GB": (1024, 108, 1.41),
    "NVIDIA L4": (512, 58, 2.04),
    "NVIDIA L40S": (512, 142, 2.52),
    "NVIDIA H100 80GB HBM3": (2048, 132, 1.83),
    "NVIDIA H100 PCIe": (2048, 114, 1.62),
    "NVIDIA B200": (4096, 148, 1.835),
    "AMD Instinct MI300X": (1024, 304, 2.1),
}


def test_running_out_of_memory_is_told_from_other_failures():
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jnp.zeros((2**29, 2**29)).block_until_ready()  # More than any address space holds.
    assert is_out_of_memory(caught.value) and not is_out_of_memory(RuntimeError("no room"))


@pytest.mark.parametrize("kind", ARITHMETIC)
def test_a_cards_peak_follows_from_its_units_and_clock(kind):
    per_clock, cores, gigahertz = ARITHMETIC[kind]
    assert peak_flops(kind) == pytest.approx(2 * per_clock * cores * gigahertz * 1e9, rel=0.02)


@pytest.mark.parametrize(
    "kind",
    [
        "NVIDIA A10G",
        "NVIDIA T400",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA RTX A1000",
        "NVIDIA A100 MIG 1g.5gb",
        "cpu",
    ],
)
def test_a_similar_name_is_not_taken_for_a_known_card(kind):
    assert peak_flops(kind) is None
