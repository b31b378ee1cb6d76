//! An entry point for each row of the variant table.

use crate::abi::attention::{
    CombineParams, MergeParams, MmaParams as AttentionMmaParams, MmaTile as AttentionMmaTile, PrepareParams,
    WgmmaParams as AttentionWgmmaParams, WgmmaTile as AttentionWgmmaTile,
};
use crate::abi::dual_gemm::*;
use crate::abi::probes::ProbeParams;
use crate::abi::quantize::ConvertParams;
use crate::abi::variants::{Arch, Archs, has_at};
use crate::ptx::thread::HOPPER;
use crate::*;

/// Tiles are typed by their size in blocks of 16.
const fn blocks(elements: u32) -> usize {
    elements as usize / 16
}

/// Whether this compilation makes the kernel. The build script divides the table among parallel runs of
/// the compiler by giving each a list of `,name,`; the other entry points are left empty.
const fn wanted(listed_name: &str, archs: Archs) -> bool {
    if !archs.contains(if HOPPER { Arch::Sm90a } else { Arch::Sm80 }) {
        return false;
    }
    let Some(list) = option_env!("FERROFUSE_ENTRIES") else { return true };
    let mut start = 0;
    while start < list.len() && !has_at(list.as_bytes(), start, listed_name.as_bytes()) {
        start += 1;
    }
    start < list.len()
}

macro_rules! entry {
    ($name:expr, $archs:ident, $params:ty, |$p:ident| $body:expr) => {
        const _: () = {
            /// # Safety
            /// Launched as planned.
            // SAFETY: names in the table are unique, and nothing else is linked into a module.
            #[unsafe(export_name = $name)]
            unsafe extern "ptx-kernel" fn entry($p: $params) {
                if const { wanted(concat!(",", $name, ","), Archs::$archs) } {
                    $body
                }
            }
        };
    };
}

macro_rules! entries {
    (
        tiled {$($family:ident($tile_type:ty) for $archs:ident: $params:ty => $run:expr, {
            $($name:ident = $tile:expr;)+
        })*}
        plain {$($plain:ident for $plain_archs:ident $(by $blocks:literal)? $(with $shared:expr)?, $threads:expr, $plain_params:ty => $plain_run:expr;)*}
    ) => {
        $($(const _: () = {
            const TILE: $tile_type = $tile;
            entries!(concat!(stringify!($name), "_f16"), F16, $archs, $params, $run);
            entries!(concat!(stringify!($name), "_bf16"), Bf16, $archs, $params, $run);
        };)+)*
        $(entry!(stringify!($plain), $plain_archs, $plain_params, |p| $plain_run(&p));)*
    };
    ($name:expr, $element:ident, $archs:ident, $params:ty, $run:expr) => {
        const _: () = {
            type T = tile::$element;
            entry!($name, $archs, $params, |p| $run(TILE, &p, param_address!($name)));
        };
    };
}

with_variants!(entries);
