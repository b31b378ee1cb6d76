"""Matrix products in Triton, `C = A Bᵀ` with C in f32, whose PTX the simulator must run as it is.

Every kernel takes A, A's scales, B, B's scales and C. Sizes are constants, and multiples of the tile.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def load_tile(
    matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, width: tl.constexpr, steps: tl.constexpr
) -> tl.tensor:
    """Loads `width` columns of a row-major matrix that is `steps` times as wide."""
    return tl.load(matrix + rows[:, None] * (width * steps) + (step * width + tl.arange(0, width))[None, :])


@triton.jit
def by_pointers(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    c: tl.tensor,
    n: tl.constexpr,
    steps: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    width: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    """A step takes `width` stored elements of each row. With `groups` scales for them, they are e2m1."""
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(steps):
        left, right = load_tile(a, rows, step, width, steps), load_tile(b, columns, step, width, steps)
        if groups == 0:
            total = tl.dot(left, right.T, total)
        else:
            left_scales = load_tile(a_scales, rows, step, groups, steps)
            right_scales = load_tile(b_scales, columns, step, groups, steps)
            total = tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1", total)
    tl.store(c + rows[:, None] * n + columns[None, :], total)


@triton.jit
def load_blocked(scales: tl.tensor, row: tl.tensor, step: tl.tensor, rows: tl.constexpr) -> tl.tensor:
    """Loads 16 scales of each row from the blocked layout, whose map is [1, rows / 128, K / 64, 2, 256]."""
    tiles = scales.load([0, row // 128, 4 * step, 0, 0]).reshape(rows // 128, 4, 32, 4, 4)
    return tiles.trans(0, 3, 2, 1, 4).reshape(rows, 16)


@triton.jit
def by_tma(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    c: tl.tensor,
    n: tl.constexpr,
    steps: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
) -> None:
    """NVFP4 through tensor maps, with blocked scales. A step takes 256 elements of K."""
    row, column = tl.program_id(0) * tile_m, tl.program_id(1) * tile_n
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(steps):
        left, right = a.load([row, 128 * step]), b.load([column, 128 * step])
        left_scales = load_blocked(a_scales, row, step, tile_m)
        right_scales = load_blocked(b_scales, column, step, tile_n)
        total = tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1", total)
    rows, columns = row + tl.arange(0, tile_m), column + tl.arange(0, tile_n)
    tl.store(c + rows[:, None] * n + columns[None, :], total)


@gluon.jit
def start_loading(tensor: gl.tensor, corner: gl.tuple, loaded: gl.tensor, paired: gl.constexpr) -> gl.tensor:
    box = gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout)
    tma.async_load(tensor, corner, loaded, box, multicast=paired)
    return box


@gluon.jit
def copy_scales(box: gl.tensor, rows: gl.constexpr, ctas: gl.constexpr) -> gl.tensor:
    """Copies blocked scales to tensor memory. `ctas` says how a pair divides them."""
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout(cga_layout=ctas)
    scales = blackwell.allocate_tensor_memory(gl.float8e4nv, [rows, 16], layout)
    by_rows = box.reshape((rows // 128, 4, 32, 4, 4)).permute((0, 3, 2, 1, 4))
    blackwell.tcgen05_copy(by_rows.reshape((rows, 16)), scales)
    return scales


@gluon.jit
def one_tile(
    a: gl.tensor,
    a_scales: gl.tensor,
    b: gl.tensor,
    b_scales: gl.tensor,
    c: gl.tensor,
    m: gl.constexpr,
    n: gl.constexpr,
    shape: gl.constexpr,
) -> None:
    """One step of `by_tma` in Gluon, which can choose a `tcgen05.ld` shape. 256 rows take a pair of CTAs."""
    paired: gl.constexpr = m == 256
    divided: gl.constexpr = [[1, 0]] if paired else []
    repeated: gl.constexpr = [[0, 0]] if paired else []
    loaded, multiplied = mbarrier.allocate_mbarrier(two_ctas=paired), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, count=1)
    mbarrier.init(multiplied, count=1)
    mbarrier.expect(
        loaded, a.nbytes_per_cta + b.nbytes_per_cta + a_scales.nbytes_per_cta + b_scales.nbytes_per_cta
    )
    left, right = start_loading(a, [0, 0], loaded, paired), start_loading(b, [0, 0], loaded, paired)
    left_box = start_loading(a_scales, [0, 0, 0, 0, 0], loaded, paired)
    right_box = start_loading(b_scales, [0, 0, 0, 0, 0], loaded, paired)
    mbarrier.wait(loaded, 0)

    layout: gl.constexpr = blackwell.TensorMemoryLayout(
        (128, n), col_stride=1, cga_layout=divided, two_ctas=paired
    )
    total = blackwell.allocate_tensor_memory(gl.float32, [m, n], layout)
    left_scales, right_scales = copy_scales(left_box, m, divided), copy_scales(right_box, n, repeated)
    blackwell.tcgen05_mma_scaled(
        left,
        right.permute((1, 0)),
        total,
        left_scales,
        right_scales,
        "e2m1",
        "e2m1",
        use_acc=False,
        mbarriers=[multiplied],
    )
    mbarrier.wait(multiplied, 0, deps=[left, right, left_box, right_box])

    values = total.load(total.get_reg_layout(instr_variant=shape))
    rows = gl.arange(0, m, gl.SliceLayout(1, values.type.layout))
    columns = gl.arange(0, n, gl.SliceLayout(0, values.type.layout))
    gl.store(c + rows[:, None] * n + columns[None, :], values)
