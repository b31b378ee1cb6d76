//! Turns each row of the kernel table into an entry point. `abi/table.rs` describes the table.

use crate::abi::{Arch, Archs};

/// The 16 x 16 fragments along a side of this many elements, which is how register tiles are typed.
#[allow(dead_code, reason = "a family may have no tiled kernel")]
pub const fn fragments(elements: u32) -> usize {
    elements as usize / 16
}

/// Whether this compilation makes the kernel. The build script divides a family among parallel runs of the
/// compiler by giving each a list of `,name,`. The other entry points are left empty, and are thrown away.
pub const fn is_wanted(listed_name: &str, archs: Archs) -> bool {
    archs.contains(Arch::CURRENT)
        && match option_env!("FERROFUSE_ENTRIES") {
            Some(list) => contains(list.as_bytes(), listed_name.as_bytes()),
            None => true,
        }
}

const fn contains(text: &[u8], part: &[u8]) -> bool {
    let (mut start, mut matched) = (0, 0);
    while matched < part.len() && start + part.len() <= text.len() {
        (start, matched) =
            if text[start + matched] == part[matched] { (start, matched + 1) } else { (start + 1, 0) };
    }
    matched == part.len()
}

macro_rules! kernels {
    ($($(#[$doc:meta])* $kind:ident $group:ident $types:tt => $run:expr, $rows:tt)+) => {
        $(kernels!(@group $kind $types $run, $rows);)+
    };

    (@group plain ($params:ty) $run:expr, { $name:ident for $($arch:ident)|+ = $resources:expr; }) => {
        kernels!(@entry stringify!($name), archs!($($arch)|+), $params, |p| $run(&p));
    };
    (@group tiled ($params:ty, $tile_type:ty) $run:expr, { $($name:ident for $($arch:ident)|+ = $tile:expr;)+ }) => {
        $(const _: () = {
            #[allow(unused_imports, reason = "it is there for the table's use")]
            use $crate::entry::fragments;
            const TILE: $tile_type = $tile;
            kernels!(@typed concat!(stringify!($name), "_f16"), F16, archs!($($arch)|+), $params, $run);
            kernels!(@typed concat!(stringify!($name), "_bf16"), Bf16, archs!($($arch)|+), $params, $run);
        };)+
    };
    (@group untyped ($params:ty, $tile_type:ty) $run:expr, { $($name:ident for $($arch:ident)|+ = $tile:expr;)+ }) => {
        $(const _: () = {
            #[allow(unused_imports, reason = "it is there for the table's use")]
            use $crate::entry::fragments;
            const TILE: $tile_type = $tile;
            kernels!(@entry stringify!($name), archs!($($arch)|+), $params,
                |p| $run(TILE, &p, param_address!(stringify!($name))));
        };)+
    };

    (@typed $name:expr, $element:ident, $archs:expr, $params:ty, $run:expr) => {
        const _: () = {
            type T = $crate::tile::$element;
            kernels!(@entry $name, $archs, $params, |p| $run(TILE, &p, param_address!($name)));
        };
    };
    (@entry $name:expr, $archs:expr, $params:ty, |$p:ident| $body:expr) => {
        const _: () = {
            /// # Safety
            /// Launched as planned.
            // SAFETY: names in the table are unique, and nothing else is linked into a module.
            #[unsafe(export_name = $name)]
            unsafe extern "ptx-kernel" fn entry($p: $params) {
                if const { $crate::entry::is_wanted(concat!(",", $name, ","), $archs) } {
                    $body
                }
            }
        };
    };
}
