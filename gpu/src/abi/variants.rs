//! The table of kernels. The entry points, the build and the planners all read it.

use super::attention::{
    HELPER_THREADS, MmaTile as AttentionMmaTile, PREPARE_SHARED_BYTES, WgmmaTile as AttentionWgmmaTile,
};
use super::dual_gemm::{FINISH_THREADS, MmaTile, Nvfp4Tile, STAGE_THREADS, WgmmaTile};
use super::quantize::{CONVERT_SHARED_BYTES, CONVERT_THREADS};
use super::{Bounds, Dtype, probes};

/// Hands the table to a macro.
///
/// A `tiled` family is compiled for each of its tiles in both element types. It names its [`Family`], the
/// architectures, the parameter struct, and the function to run, in terms of the element type `T` and
/// the row's `TILE`. A `plain` kernel is compiled once, for blocks of at most the given size; `by N` keeps its
/// registers few enough for N of them to share an SM, and `with BYTES` states its shared memory.
macro_rules! with_variants {
    ($consumer:ident) => {
        $consumer! {
            tiled {
                GemmWgmma(WgmmaTile) for Sm90a: WgmmaParams
                => dual_gemm::wgmma::run::<
                    T, { TILE.products() as usize }, { blocks(TILE.columns) }, { blocks(2 * TILE.columns) },
                >, {
                    dual_gemm_wgmma_320x48 = WgmmaTile::new(320, 48);
                    dual_gemm_wgmma_192x96 = WgmmaTile::new(192, 96);
                    dual_gemm_wgmma_192x64 = WgmmaTile::new(192, 64);
                    dual_gemm_wgmma_192x32 = WgmmaTile::new(192, 32);
                    dual_gemm_wgmma_128x128 = WgmmaTile::new(128, 128);
                    dual_gemm_wgmma_128x112 = WgmmaTile::new(128, 112);
                    dual_gemm_wgmma_128x96 = WgmmaTile::new(128, 96);
                    dual_gemm_wgmma_128x96_turns = WgmmaTile::new(128, 96).in_turns();
                    dual_gemm_wgmma_128x80 = WgmmaTile::new(128, 80);
                    dual_gemm_wgmma_128x64 = WgmmaTile::new(128, 64);
                    dual_gemm_wgmma_128x48 = WgmmaTile::new(128, 48);
                    dual_gemm_wgmma_128x32 = WgmmaTile::new(128, 32);
                    dual_gemm_wgmma_64x128 = WgmmaTile::new(64, 128);
                    dual_gemm_wgmma_64x112 = WgmmaTile::new(64, 112);
                    dual_gemm_wgmma_64x64 = WgmmaTile::new(64, 64);
                    dual_gemm_wgmma_64x32 = WgmmaTile::new(64, 32);
                    dual_gemm_wgmma_64x16 = WgmmaTile::new(64, 16);
                }
                GemmMma(MmaTile) for Sm80: MmaParams
                => dual_gemm::mma::run::<
                    T, { blocks(TILE.warp_rows) }, { blocks(TILE.warp_columns) },
                    { TILE.stages as usize - 2 },
                >, {
                    dual_gemm_mma_128x64 = MmaTile::new([128, 64], [64, 32], 3);
                    dual_gemm_mma_64x64 = MmaTile::new([64, 64], [64, 16], 4);
                    dual_gemm_mma_16x64 = MmaTile::new([16, 64], [16, 16], 4);
                }
                GemmNvfp4(Nvfp4Tile) for Sm90a: Nvfp4Params
                => dual_gemm::nvfp4::on_wgmma::<
                    T, { blocks(TILE.tokens) }, { TILE.weight_stages as usize - 1 },
                >, {
                    dual_gemm_nvfp4_wgmma_16 = Nvfp4Tile::new(16, 16, 4, 5, 3).with_producer();
                    dual_gemm_nvfp4_wgmma_32 = Nvfp4Tile::new(32, 16, 4, 4, 3).with_producer();
                    dual_gemm_nvfp4_wgmma_64 = Nvfp4Tile::new(64, 16, 2, 6, 2).with_producer();
                    dual_gemm_nvfp4_wgmma_128 = Nvfp4Tile::new(128, 8, 2, 4, 3).with_producer();
                    dual_gemm_nvfp4_wgmma_128_wide = Nvfp4Tile::new(128, 12, 2, 4, 2).with_producer();
                    dual_gemm_nvfp4_wgmma_192 = Nvfp4Tile::new(192, 8, 1, 7, 3).with_producer();
                    dual_gemm_nvfp4_wgmma_256 = Nvfp4Tile::new(256, 8, 1, 5, 3).with_producer();
                }
                GemmNvfp4(Nvfp4Tile) for Sm80: Nvfp4Params
                => dual_gemm::nvfp4::on_mma::<T, { blocks(TILE.tokens) }>, {
                    dual_gemm_nvfp4_mma_16 = Nvfp4Tile::new(16, 8, 4, 3, 3);
                    dual_gemm_nvfp4_mma_64 = Nvfp4Tile::new(64, 8, 2, 3, 2);
                    dual_gemm_nvfp4_mma_128 = Nvfp4Tile::new(128, 8, 1, 3, 2);
                }
                AttentionWgmma(AttentionWgmmaTile) for Sm90a: AttentionWgmmaParams
                => attention::wgmma::run::<T, { blocks(TILE.head_dim) }, { blocks(TILE.keys) }>, {
                    attention_wgmma_d64_192x128 = AttentionWgmmaTile::new(64, 192, 128, false);
                    attention_wgmma_d64_128x128 = AttentionWgmmaTile::new(64, 128, 128, true);
                    attention_wgmma_d64_64x128 = AttentionWgmmaTile::new(64, 64, 128, true);
                    attention_wgmma_d96_192x96 = AttentionWgmmaTile::new(96, 192, 96, false);
                    attention_wgmma_d96_128x128 = AttentionWgmmaTile::new(96, 128, 128, true);
                    attention_wgmma_d128_128x128 = AttentionWgmmaTile::new(128, 128, 128, true);
                    attention_wgmma_d192_128x96 = AttentionWgmmaTile::new(192, 128, 96, false);
                    attention_wgmma_d256_128x64 = AttentionWgmmaTile::new(256, 128, 64, false);
                }
                AttentionMma(AttentionMmaTile) for Both: AttentionMmaParams
                => attention::mma::run::<
                    T, { blocks(TILE.head_dim) }, { blocks(TILE.warp_rows) }, { blocks(TILE.warp_keys) },
                    { TILE.stages as usize - 2 },
                >, {
                    attention_mma_d64_16x128 = AttentionMmaTile::new(64, [16, 128], [16, 32], 3);
                    attention_mma_d64_64x64 = AttentionMmaTile::new(64, [64, 64], [16, 64], 4);
                    attention_mma_d128_16x64 = AttentionMmaTile::new(128, [16, 64], [16, 16], 3);
                    attention_mma_d128_16x128 = AttentionMmaTile::new(128, [16, 128], [16, 16], 3);
                    attention_mma_d128_64x64 = AttentionMmaTile::new(128, [64, 64], [16, 64], 3);
                    attention_mma_d256_32x32 = AttentionMmaTile::new(256, [32, 32], [16, 16], 3);
                    attention_mma_d256_64x32 = AttentionMmaTile::new(256, [64, 32], [16, 32], 2);
                }
                AttentionMma(AttentionMmaTile) for Sm80: AttentionMmaParams
                => attention::mma::run::<
                    T, { blocks(TILE.head_dim) }, { blocks(TILE.warp_rows) }, { blocks(TILE.warp_keys) },
                    { TILE.stages as usize - 2 },
                >, {
                    attention_mma_d64_128x64 = AttentionMmaTile::new(64, [128, 64], [32, 64], 3);
                    attention_mma_d128_128x48 = AttentionMmaTile::new(128, [128, 48], [32, 48], 2);
                    attention_mma_d256_128x64 = AttentionMmaTile::new(256, [128, 64], [16, 64], 2);
                }
            }
            plain {
                attention_prepare for Both with PREPARE_SHARED_BYTES, HELPER_THREADS, PrepareParams
                => attention::prepare::run;
                attention_combine for Both, HELPER_THREADS, CombineParams => attention::combine::run;
                attention_merge for Both, HELPER_THREADS, MergeParams => attention::merge::run;
                nvfp4_amax for Both by 5 with CONVERT_SHARED_BYTES, CONVERT_THREADS, ConvertParams
                => nvfp4::quantize::amax;
                nvfp4_quantize for Both by 5 with CONVERT_SHARED_BYTES, CONVERT_THREADS, ConvertParams
                => nvfp4::quantize::quantize;
                nvfp4_dequantize for Both by 5 with CONVERT_SHARED_BYTES, CONVERT_THREADS, ConvertParams
                => nvfp4::quantize::dequantize;
                dual_gemm_stage for Both by 2, STAGE_THREADS, StageParams => dual_gemm::stage::run;
                dual_gemm_finish for Both, FINISH_THREADS, FinishParams => dual_gemm::finish::run;

                probe_integer for Both with probes::BYTES, probes::THREADS, ProbeParams => probes::arithmetic::integer;
                probe_float for Both with probes::BYTES, probes::THREADS, ProbeParams => probes::arithmetic::float;
                probe_exchange for Both with probes::BYTES, probes::THREADS, ProbeParams => probes::movement::exchange;
                probe_memory for Both with probes::BYTES, probes::THREADS, ProbeParams => probes::movement::memory;
                probe_tensor_copies for Sm90a with probes::BYTES, probes::THREADS, ProbeParams => probes::movement::tensor_copies;
                probe_warp_product for Both with probes::BYTES, probes::THREADS, ProbeParams => probes::matrix::warp_product;
                probe_warpgroup_product for Sm90a with probes::BYTES, probes::THREADS, ProbeParams => probes::matrix::warpgroup_product;
                probe_print for Both with probes::BYTES, probes::THREADS, ProbeParams => probes::print;
            }
        }
    };
}

/// The instruction sets that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    /// Every card from Ampere on.
    Sm80,
    /// Hopper alone.
    Sm90a,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Sm80, Self::Sm90a];

    /// The name that PTX and its tools use.
    pub const fn target(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm90a => "sm_90a",
        }
    }
}

/// The architectures that one kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Archs {
    Sm80,
    Sm90a,
    /// The Hopper build differs only in that it can overlap with its neighbours in the stream.
    Both,
}

impl Archs {
    pub const fn contains(self, arch: Arch) -> bool {
        matches!((self, arch), (Self::Both, _) | (Self::Sm80, Arch::Sm80) | (Self::Sm90a, Arch::Sm90a))
    }
}

/// What a kernel does, with the tile it was compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    GemmWgmma(WgmmaTile),
    GemmMma(MmaTile),
    GemmNvfp4(Nvfp4Tile),
    AttentionWgmma(AttentionWgmmaTile),
    AttentionMma(AttentionMmaTile),
    /// A kernel with one form, found by its name.
    Plain {
        shared_bytes: u32,
    },
}

impl Family {
    /// The most dynamic shared memory that a block is launched with.
    pub const fn shared_bytes(self) -> u32 {
        match self {
            Self::GemmWgmma(tile) => tile.shared_bytes(),
            Self::GemmMma(tile) => tile.shared_bytes(),
            Self::GemmNvfp4(tile) => tile.shared_bytes(tile.max_warps),
            Self::AttentionWgmma(tile) => tile.shared_bytes(),
            Self::AttentionMma(tile) => tile.shared_bytes(),
            Self::Plain { shared_bytes } => shared_bytes,
        }
    }
}

/// One kernel.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    /// The entry point's name.
    pub name: &'static str,
    pub family: Family,
    /// The element type, if it is compiled in.
    pub dtype: Option<Dtype>,
    pub archs: Archs,
    pub bounds: Bounds,
}

macro_rules! table {
    (
        tiled {$($family:ident($tile_type:ty) for $archs:ident: $params:ty => $run:expr, {
            $($name:ident = $tile:expr;)+
        })*}
        plain {$($plain:ident for $plain_archs:ident $(by $blocks:literal)? $(with $shared:expr)?, $threads:expr, $plain_params:ty => $plain_run:expr;)*}
    ) => {
        /// Every kernel.
        pub const VARIANTS: &[Variant] = &[
            $($(
                table!(concat!(stringify!($name), "_f16"), $family, $tile, F16, $archs),
                table!(concat!(stringify!($name), "_bf16"), $family, $tile, Bf16, $archs),
            )+)*
            $(Variant {
                name: stringify!($plain),
                family: Family::Plain { shared_bytes: [$($shared,)? 0][0] },
                dtype: None,
                archs: Archs::$plain_archs,
                bounds: Bounds { threads: $threads, blocks: [$($blocks,)? 1][0] },
            },)*
        ];
    };
    ($name:expr, $family:ident, $tile:expr, $dtype:ident, $archs:ident) => {
        Variant {
            name: $name,
            family: Family::$family($tile),
            dtype: Some(Dtype::$dtype),
            archs: Archs::$archs,
            bounds: $tile.bounds(),
        }
    };
}

with_variants!(table);

/// Whether `text` has `part` at byte `start`.
#[inline]
pub(crate) const fn has_at(text: &[u8], start: usize, part: &[u8]) -> bool {
    let mut i = 0;
    while i < part.len() && start + i < text.len() && text[start + i] == part[i] {
        i += 1;
    }
    i == part.len()
}

/// The row of [`VARIANTS`] with this name. In a constant, a wrong name fails the build.
#[inline]
pub const fn index_of(name: &str) -> Option<usize> {
    let mut index = 0;
    while index < VARIANTS.len() {
        let candidate = VARIANTS[index].name.as_bytes();
        if candidate.len() == name.len() && has_at(candidate, 0, name.as_bytes()) {
            return Some(index);
        }
        index += 1;
    }
    None
}
