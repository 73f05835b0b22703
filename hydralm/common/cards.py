"""The GPUs whose datasheets we know."""

from typing import NamedTuple


class Card(NamedTuple):
    driver_name: str
    memory_gib: float  # what CUDA offers, rounded down
    tflops: float  # dense bf16 with fp32 accumulation
    memory_gb_per_s: float
    link_gb_per_s: float  # to another GPU of the node, one way: NVLink, or else PCIe


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 79.1, 989, 3350, 450),
    "h100-pcie": Card("NVIDIA H100 PCIe", 79.1, 756, 2000, 64),
    "h200": Card("NVIDIA H200", 139.7, 989, 4800, 450),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 39.3, 312, 1555, 300),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", 79.1, 312, 2039, 300),
    "a100-80gb-pcie": Card("NVIDIA A100 80GB PCIe", 79.1, 312, 1935, 32),
    "l40s": Card("NVIDIA L40S", 44.3, 362, 864, 32),
    "l4": Card("NVIDIA L4", 21.9, 121, 300, 32),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 31.3, 209, 1792, 64),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", 23.5, 165, 1008, 32),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", 23.5, 71, 936, 32),
    "rtx3060": Card("NVIDIA GeForce RTX 3060", 11.6, 25.5, 360, 32),
}

PEAK_TFLOPS = {card.driver_name: card.tflops for card in CARDS.values()}
