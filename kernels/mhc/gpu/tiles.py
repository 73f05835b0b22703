"""Block sizes, warps and pipeline depths, as each kernel's keyword arguments. Tuned on an H100."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from hydralm.kernels.hardware import gpu_of

Settings = dict[str, int]

# One 16-byte access for each thread of a warp, in bf16.
COLUMNS_PER_WARP = 256
MIN_DOT = 16
SCRATCH_BYTES = 8192


def _rows(n: int, width: int, columns: int) -> Settings:
    block_d = next_power_of_2(columns)
    warps = min(16, max(1, block_d // COLUMNS_PER_WARP))
    return {"N": n, "WIDTH": width, "BLOCK_N": next_power_of_2(n), "BLOCK_D": block_d, "num_warps": warps}


def extract_forward(n: int, width: int) -> Settings:
    return _rows(n, width, width)


def extract_backward(streams: Tensor, operands: int) -> tuple[int, Settings]:
    """Also the programs for each multiprocessor. `operands` is the number of rows loaded for a token."""
    n, width = streams.shape[2:]
    settings = _rows(n, width, width)
    programs = cdiv(12, settings["num_warps"])
    # Three stages take two buffers, and layout changes up to a row of fp32.
    program_bytes = (2 * operands * streams.element_size() + 4) * settings["BLOCK_D"]
    pipelined = programs * program_bytes + SCRATCH_BYTES <= gpu_of(streams.device).shared_memory
    return programs, settings | {"STAGES": 3 if pipelined else 1}


def inject_forward(n: int, width: int) -> Settings:
    return _rows(n, width, min(width, 1024))


def inject_backward(n: int, width: int) -> Settings:
    return _rows(n, width, min(width, 1024))


def dynamic_maps(n: int) -> Settings:
    """Up to four streams, each thread has a matrix to itself."""
    return {"N": n, "BLOCK_N": next_power_of_2(n), "BLOCK_T": 32 if n <= 4 else 2, "num_warps": 1}


def _projection(streams: Tensor, rows: int) -> Settings:
    n, width = streams.shape[2:]
    return {"N": n, "WIDTH": width, "ROWS": rows, "BLOCK_R": max(MIN_DOT, next_power_of_2(rows))}


def project_forward(streams: Tensor, rows: int) -> Settings:
    settings = _projection(streams, rows)
    block_d = (128 if rows <= 32 else 64) if streams.element_size() == 2 else 32
    return settings | {"BLOCK_T": 64, "BLOCK_D": block_d, "num_warps": 4, "num_stages": 3}


def project_backward(streams: Tensor, rows: int) -> tuple[int, Settings]:
    """Also the programs for each multiprocessor."""
    (n, width), size = streams.shape[2:], streams.element_size()
    settings, block_n = _projection(streams, rows), next_power_of_2(n)
    block_r, shared_memory = settings["BLOCK_R"], gpu_of(streams.device).shared_memory
    # fn's gradient takes 64 registers of each thread, and twice that for eight streams.
    block_d = min(128, next_power_of_2(width), max(32, 64 * 256 // (block_n * block_r)))
    block_d = max(MIN_DOT, block_d * 2 // size // (1 if shared_memory >= 160 * 1024 else 2))
    stage_bytes = MIN_DOT * (size * ((2 * n + 1) * block_d + block_r) + 4 * (block_n**2 + block_n + 5))
    free_bytes = shared_memory - size * n * block_r * block_d - SCRATCH_BYTES
    stages = min(3, 1 + free_bytes // stage_bytes)
    blocks = {"BLOCK_N": block_n, "BLOCK_T": MIN_DOT, "BLOCK_D": block_d}
    return 1, settings | blocks | {"STAGES": stages, "num_warps": 8}
