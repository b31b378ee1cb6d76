//! The table of kernels as the host sees it. The build script and the planners read it.
//!
//! Kernels come in families, which are compiled apart. Each family lists its own in `abi/FAMILY/kernels.rs`, with
//! the `kernels!` macro. For the host that macro is the one below, and for the GPU it is the one in `entry.rs`,
//! which makes the entry points. Both take the parameter type from the same place, so they cannot disagree.
//!
//! ```text
//! kernels! {
//!     tiled MMA(MmaParams, MmaTile) => crate::gemm::mma::run::<T, { fragments(TILE.rows) }>, {
//!         gemm_mma_64x64 for Sm80 | Sm90a = MmaTile { rows: 64, columns: 64 };
//!     }
//!     plain FINISH(FinishParams) => crate::gemm::finish::run, {
//!         gemm_finish for All = Resources::threads(256);
//!     }
//! }
//! ```
//!
//! A `tiled` group becomes a [`Tiled`] constant. Each of its rows is compiled twice, with `_f16` and `_bf16` added
//! to its name. The function may be generic over the element type `T` and over the row's `TILE`, and is called with
//! the tile, the parameters and their address. The tile's `bounds()` and `shared_bytes()` give its resources.
//!
//! An `untyped` group is a `tiled` one without `T`. Each of its rows is compiled once, under its own name.
//!
//! A `plain` group has one row, and becomes a [`Plain`] constant. Its function is called with the parameters.

use core::marker::PhantomData;

use super::{Archs, Bounds, Dtype};

/// Every family. Its name is the `--cfg family` that `lib.rs` and `abi/mod.rs` test.
pub const FAMILIES: &[Family] = &[
    Family { name: "gemm", groups: super::gemm::kernels::GROUPS },
    Family { name: "dequantizing", groups: super::gemm::dequantizing::kernels::GROUPS },
    Family { name: "streaming", groups: super::gemm::streaming::kernels::GROUPS },
    Family { name: "fp8", groups: super::gemm::fp8::kernels::GROUPS },
    Family { name: "blackwell", groups: super::blackwell::kernels::GROUPS },
    Family { name: "attention", groups: super::attention::kernels::GROUPS },
    Family { name: "quantize", groups: super::quantize::kernels::GROUPS },
    Family { name: "repack", groups: super::repack::kernels::GROUPS },
    Family { name: "layer", groups: super::layer::kernels::GROUPS },
    Family { name: "probes", groups: super::probes::kernels::GROUPS },
];

/// Kernels that are compiled from the same sources.
pub struct Family {
    pub name: &'static str,
    groups: &'static [&'static [Variant]],
}

impl Family {
    pub fn variants(&self) -> impl Iterator<Item = &'static Variant> + use<> {
        self.groups.iter().copied().flatten()
    }
}

/// One kernel, which has a PTX module for each of its architectures.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    /// The entry point's name.
    pub name: &'static str,
    /// The element type, if it is compiled in.
    pub dtype: Option<Dtype>,
    pub archs: Archs,
    pub resources: Resources,
}

/// What a CTA of a kernel may use.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    pub bounds: Bounds,
    /// The most dynamic shared memory that a CTA is launched with.
    pub shared_bytes: u32,
}

impl Resources {
    /// At most this many threads, and no shared memory.
    pub const fn threads(threads: u32) -> Self {
        Self { bounds: Bounds { threads, blocks: 1 }, shared_bytes: 0 }
    }

    /// Keeps a thread's registers few enough for this many CTAs to share an SM.
    pub const fn ctas_per_sm(self, ctas: u32) -> Self {
        Self { bounds: Bounds { blocks: ctas, ..self.bounds }, ..self }
    }

    pub const fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

/// The variant at `row` when all families are laid end to end, or else the number of rows.
const fn find(row: usize) -> Result<&'static Variant, usize> {
    let (mut family, mut first) = (0, 0);
    while family < FAMILIES.len() {
        let mut groups = FAMILIES[family].groups;
        while let [group, rest @ ..] = groups {
            if row - first < group.len() {
                return Ok(&group[row - first]);
            }
            (groups, first) = (rest, first + group.len());
        }
        family += 1;
    }
    Err(first)
}

/// The number of rows in [`VARIANTS`].
pub const ROWS: usize = match find(usize::MAX) {
    Ok(_) => unreachable!(),
    Err(rows) => rows,
};

/// Every kernel, family by family.
pub static VARIANTS: [&Variant; ROWS] = {
    let mut variants = [&FAMILIES[0].groups[0][0]; ROWS];
    let mut row = 0;
    while let Ok(variant) = find(row) {
        variants[row] = variant;
        row += 1;
    }
    variants
};

/// The row of [`VARIANTS`] with this name. The build script refuses a table in which two rows share a name.
const fn row_of(name: &str) -> usize {
    let mut row = 0;
    while !is_same(VARIANTS[row].name.as_bytes(), name.as_bytes()) {
        row += 1;
    }
    row
}

const fn is_same(a: &[u8], b: &[u8]) -> bool {
    let mut i = 0;
    while a.len() == b.len() && i < a.len() && a[i] == b[i] {
        i += 1;
    }
    i == a.len() && i == b.len()
}

/// A kernel that has one form, and whose entry point takes a `P`.
pub struct Plain<P> {
    row: usize,
    params: PhantomData<P>,
}

impl<P> Plain<P> {
    pub(super) const fn new(name: &str) -> Self {
        Self { row: row_of(name), params: PhantomData }
    }

    /// Its row of [`VARIANTS`].
    pub fn row(&self) -> usize {
        self.row
    }
}

/// A kernel that is compiled for several tiles of type `T`, and whose entry points all take a `P`.
pub struct Tiled<P, T: 'static> {
    first_row: usize,
    /// One for each row.
    tiles: &'static [T],
    params: PhantomData<P>,
}

impl<P, T: Copy> Tiled<P, T> {
    pub(super) const fn new(first_name: &str, tiles: &'static [T]) -> Self {
        Self { first_row: row_of(first_name), tiles, params: PhantomData }
    }

    /// Its rows of [`VARIANTS`], each with its tile.
    pub fn rows(&self) -> impl Iterator<Item = (usize, T)> + Clone + use<P, T> {
        (self.first_row..).zip(self.tiles.iter().copied())
    }
}

/// Declares a family's kernels, as the top of this file describes.
macro_rules! kernels {
    ($($(#[$doc:meta])* $kind:ident $group:ident $types:tt => $run:expr, $rows:tt)+) => {
        $(kernels!(@constant $kind $(#[$doc])* $group $types $rows);)+

        pub(in crate::abi) const GROUPS: &[&[$crate::abi::table::Variant]] = {
            use $crate::abi::table::{Resources, Variant};
            &[$(kernels!(@variants $kind $rows)),+]
        };
    };

    (@constant plain $(#[$doc:meta])* $group:ident ($params:ty) { $name:ident $($rest:tt)+ }) => {
        $(#[$doc])*
        pub const $group: $crate::abi::table::Plain<$params> = $crate::abi::table::Plain::new(stringify!($name));
    };
    (@constant tiled $(#[$doc:meta])* $group:ident ($params:ty, $tile_type:ty) {
        $($name:ident for $($arch:ident)|+ = $tile:expr;)+
    }) => {
        $(#[$doc])*
        pub const $group: $crate::abi::table::Tiled<$params, $tile_type> =
            $crate::abi::table::Tiled::new([$(concat!(stringify!($name), "_f16")),+][0], &[$($tile, $tile),+]);
    };
    (@constant untyped $(#[$doc:meta])* $group:ident ($params:ty, $tile_type:ty) {
        $($name:ident for $($arch:ident)|+ = $tile:expr;)+
    }) => {
        $(#[$doc])*
        pub const $group: $crate::abi::table::Tiled<$params, $tile_type> =
            $crate::abi::table::Tiled::new([$(stringify!($name)),+][0], &[$($tile),+]);
    };

    (@variants plain { $name:ident for $($arch:ident)|+ = $resources:expr; }) => {
        &[Variant { name: stringify!($name), dtype: None, archs: archs!($($arch)|+), resources: $resources }]
    };
    (@variants tiled { $($name:ident for $($arch:ident)|+ = $tile:expr;)+ }) => {
        &[$(
            kernels!(@variant $name "_f16" F16, archs!($($arch)|+), $tile),
            kernels!(@variant $name "_bf16" Bf16, archs!($($arch)|+), $tile),
        )+]
    };
    (@variants untyped { $($name:ident for $($arch:ident)|+ = $tile:expr;)+ }) => {
        &[$(Variant {
            name: stringify!($name),
            dtype: None,
            archs: archs!($($arch)|+),
            resources: Resources { bounds: $tile.bounds(), shared_bytes: $tile.shared_bytes() },
        },)+]
    };
    (@variant $name:ident $suffix:literal $dtype:ident, $archs:expr, $tile:expr) => {
        Variant {
            name: concat!(stringify!($name), $suffix),
            dtype: Some($crate::abi::Dtype::$dtype),
            archs: $archs,
            resources: Resources { bounds: $tile.bounds(), shared_bytes: $tile.shared_bytes() },
        }
    };
}
