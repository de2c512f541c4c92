"""NVIDIA's cards, described well enough for XLA to compile for them. All are the SXM models."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: int
    cores: int  # Streaming multiprocessors.
    units_per_core: int  # For float32.
    shared_kib: int  # For each core.
    cache_bytes: int
    gigahertz: float
    memory_bytes: int
    bytes_per_second: int

    def target_config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        features = "ACCELERATED_FEATURES" if self.capability >= 9 else "NONE"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.capability} feature_extension: {features} }}
                driver_version: "13.0.0"
                runtime_version: "12.9.0"
                core_count: {self.cores}
                fpus_per_core: {self.units_per_core}
                clock_rate_ghz: {self.gigahertz}
                device_memory_size: {self.memory_bytes}
                memory_bandwidth: {self.bytes_per_second}
                l2_cache_size: {self.cache_bytes}
                shared_memory_per_core: {self.shared_kib * 1024}
                shared_memory_per_block_optin: {(self.shared_kib - 1) * 1024}
                shared_memory_per_block: {48 * 1024}
                registers_per_core_limit: {2**16}
                registers_per_block_limit: {2**16}
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: 2048
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: {2**16 - 1}
                block_dim_limit_z: {2**16 - 1}
            }}
        """


_MIB, _GB = 2**20, 10**9
CARDS = {
    "a100": Card(
        "NVIDIA A100-SXM4-80GB", 8, 108, 64, 164, 40 * _MIB, 1.41, 85_100_068_864, 2039 * _GB
    ),
    "h100": Card(
        "NVIDIA H100 80GB HBM3", 9, 132, 128, 228, 50 * _MIB, 1.98, 84_942_979_072, 3352 * _GB
    ),
    "h200": Card("NVIDIA H200", 9, 132, 128, 228, 50 * _MIB, 1.98, 151_397_597_184, 4800 * _GB),
    "b200": Card("NVIDIA B200", 10, 148, 128, 228, 126 * _MIB, 1.965, 191_502_876_672, 7672 * _GB),
}
