"""The instructions of tensor memory, tcgen05, block scales and cluster launch control, as rows."""

from collections.abc import Callable

_GROUP = r"\.cta_group::(?P<blocks>[12])"
_ON_MBARRIER = r"\.mbarrier::complete_tx::bytes"
# The scales that a row of an operand has in one instruction, by the kind's or the instruction's qualifier.
_SCALES = {"1X": 1, "2X": 2, "4X": 4, "block16": 4, "mxf8f6f4": 1, "mxf4": 2, "mxf4nvf4": 2}


def _mma(groups: dict[str, str], shape: tuple[int, ...]) -> str:
    kind, in_tensor_memory = groups["kind"], str(shape[1] > 1).lower()
    scales = _SCALES.get(groups["vector"], _SCALES.get(kind, 0))
    masks = 0 if scales or shape[4] == 1 else shape[4]
    if len(shape) != (7 if scales else 5 + bool(masks)):
        return 'trap(t, "unsupported", "a tcgen05.mma that scales its accumulator is not emulated");'
    return f"tcgen05_mma(t, {groups['blocks']}, MmaKind::{kind}, {in_tensor_memory}, {masks}, {scales});"


def _scaled_mma_sync(groups: dict[str, str], shape: tuple[int, ...]) -> str:
    if groups["kind"] == "mxf8f6f4" and "e2m1" in (groups["A"], groups["B"]):
        return 'trap(t, "unsupported", "an mma.sync whose 4-bit elements take a byte each is not emulated");'
    scales, are_powers = _SCALES[groups["vector"] or groups["kind"]], str(groups["scale"] == "8m0").lower()
    return f"return mma_sync(t, Element::{groups['A']}, Element::{groups['B']}, {scales}, {are_powers});"


def _move(groups: dict[str, str], shape: tuple[int, ...]) -> str:
    access, count = ("load", shape[0]) if groups["access"] == "ld" else ("store", shape[-1])
    return f"return move_tensor_memory(t, {access}, {groups['bits']}, {count}, {groups['is_split']});"


def _first_block(groups: dict[str, str], shape: tuple[int, ...]) -> str:
    axes = ["xyz".index(groups["axis"])] if groups["axis"] else range(3)
    parts = " ".join(f"R({k}) = cancelled_block(answer, {axis});" for k, axis in enumerate(axes))
    return f"u64 answer = R({shape[0]}); {parts}"


ROWS: list[tuple[str, str | Callable[[dict[str, str], tuple[int, ...]], str]]] = [
    (rf"tcgen05\.alloc{_GROUP}\.sync\.shared\.b32", "return allocate_tensor_memory(t, $blocks);"),
    (rf"tcgen05\.dealloc{_GROUP}\.sync\.b32", "return free_tensor_memory(t, $blocks);"),
    (rf"tcgen05\.relinquish_alloc_permit{_GROUP}\.sync", "return relinquish_tensor_memory(t);"),
    (
        r"tcgen05\.(?P<access>ld|st)\.sync\.(16|32)x(?P<bits>32|64|128|256)b(?P<is_split>x2)?\.x\d+\.b32",
        _move,
    ),
    (r"tcgen05\.wait::ld\.sync", "return wait_for_tensor_memory(t, load);"),
    (r"tcgen05\.wait::st\.sync", "return wait_for_tensor_memory(t, store);"),
    # CUTLASS's kernels have none of these fences, so the emulator cannot ask for them.
    (r"tcgen05\.fence::(before|after)_thread_sync", ""),
    (
        rf"tcgen05\.mma{_GROUP}\.kind::(?P<kind>f16|tf32|i8|(mx)?f8f6f4|mxf4|mxf4nvf4)"
        r"(\.block_scale(\.(scale_vec::)?(?P<vector>[124]X|block16|block32))?)?",
        _mma,
    ),
    # The qualifiers of a block-scaled mma.sync come before its shape or after it.
    (
        r"mma\.sync(?=.*\.block_scale)(?=.*\.m16n8k(32|64))(?=.*\.kind::(?P<kind>mxf8f6f4|mxf4nvf4|mxf4)\b)"
        r"(\.m16n8k\d+|\.row\.col|\.kind::\w+|\.block_scale|\.scale_vec::(?P<vector>[124]X))+"
        r"\.f32\.(?P<A>e4m3|e5m2|e2m1)\.(?P<B>e4m3|e5m2|e2m1)\.f32\.ue(?P<scale>8m0|4m3)",
        _scaled_mma_sync,
    ),
    (rf"tcgen05\.cp{_GROUP}\.128x(?P<bits>128|256)b", "tcgen05_copy(t, $blocks, 128, $bits);"),
    (rf"tcgen05\.cp{_GROUP}\.32x128b\.warpx4", "tcgen05_copy(t, $blocks, 32, 128);"),
    (
        rf"tcgen05\.commit{_GROUP}\.mbarrier::arrive::one\.shared(?P<is_multicast>\.multicast)?\.b64",
        "tcgen05_commit(t, $is_multicast);",
    ),
    (
        r"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d(?=.*\.cta_group::(?P<blocks>[12]))"
        rf"(\.cta_group::.|\.shared\.global|(?P<is_im2col>\.im2col)|{_ON_MBARRIER}|(?P<is_multicast>\.multicast))+",
        "tma_load(t, $rank, $is_multicast, $is_im2col, $blocks == 2);",
    ),
    (
        rf"clusterlaunchcontrol\.try_cancel\.async\.shared{_ON_MBARRIER}(?P<is_multicast>\.multicast::all)?\.b128",
        "try_cancel(t, $is_multicast);",
    ),
    # A 128-bit register keeps only its low half. Nothing but these queries can read it.
    (r"ld\.shared\.b128", "R(0) = *(u64*)locate(t, Space::shared, R(1) + R(2), 16, load);"),
    (r"clusterlaunchcontrol\.query_cancel\.is_canceled\.pred\.b128", "R(0) = R(1) >> 63;"),
    (r"clusterlaunchcontrol\.query_cancel\.get_first_ctaid(\.v4|::(?P<axis>[xyz]))\.b32\.b128", _first_block),
]
