//! The embedded kernels.

use std::fmt;
use std::sync::OnceLock;

use ferrofuse_gpu::abi::Dtype;
use ferrofuse_gpu::abi::variants::{Family, VARIANTS, Variant};

/// A family of kernels, by the instructions that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// `mma.sync` and `cp.async`, for every card from Ampere on.
    Sm80,
    /// `wgmma` and TMA, for Hopper alone.
    Sm90a,
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sm80 => "sm80",
            Self::Sm90a => "sm90a",
        })
    }
}

/// Each variant's deflated PTX for each architecture, where it was built.
static MODULES: [[Option<&[u8]>; 2]; VARIANTS.len()] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

static TEXTS: [OnceLock<String>; Kernel::COUNT] = [const { OnceLock::new() }; Kernel::COUNT];

static KERNELS: [Kernel; Kernel::COUNT] = {
    let mut kernels = [const { Kernel { index: 0 } }; Kernel::COUNT];
    let mut index = 0;
    while index < Kernel::COUNT {
        kernels[index].index = index;
        index += 1;
    }
    kernels
};

/// One compiled kernel.
pub struct Kernel {
    /// Twice its row in the variant table, plus its architecture.
    index: usize,
}

/// The kernel of the variant table's row `$name`, for an architecture. A wrong name does not compile.
macro_rules! named_kernel {
    ($name:literal, $arch:expr) => {
        $crate::Kernel::of(
            const { ferrofuse_gpu::abi::variants::index_of($name).expect("no such kernel") },
            $arch,
        )
    };
}
pub(crate) use named_kernel;

impl Kernel {
    pub(crate) const COUNT: usize = 2 * VARIANTS.len();

    /// The kernel of a row of the variant table.
    pub(crate) fn of(row: usize, arch: Arch) -> &'static Self {
        &KERNELS[2 * row + arch as usize]
    }

    /// The tiled kernels that a planner may choose from.
    pub(crate) fn tiled(arch: Arch, dtype: Dtype) -> impl Iterator<Item = (&'static Self, Family)> {
        let target = ferrofuse_gpu::abi::variants::Arch::ALL[arch as usize];
        let rows = VARIANTS.iter().enumerate();
        rows.filter(move |(_, variant)| variant.dtype == Some(dtype) && variant.archs.contains(target))
            .map(move |(row, variant)| (Self::of(row, arch), variant.family))
    }

    /// This kernel's own number, below [`Self::COUNT`].
    pub(crate) fn index(&self) -> usize {
        self.index
    }

    pub(crate) fn variant(&self) -> &'static Variant {
        &VARIANTS[self.index / 2]
    }

    /// Whether it can start before the launch ahead of it has ended, as all that are built for Hopper can.
    pub(crate) fn overlaps(&self) -> bool {
        self.arch() == Arch::Sm90a
    }

    fn deflated(&self) -> Option<&'static [u8]> {
        MODULES[self.index / 2][self.index % 2]
    }

    /// The name of its entry point.
    pub fn name(&self) -> &'static str {
        self.variant().name
    }

    /// What it is compiled for.
    pub fn arch(&self) -> Arch {
        [Arch::Sm80, Arch::Sm90a][self.index % 2]
    }

    /// Its PTX.
    pub fn ptx(&self) -> &str {
        TEXTS[self.index].get_or_init(|| match self.deflated() {
            Some(deflated) => miniz_oxide::inflate::decompress_to_vec(deflated)
                .ok()
                .and_then(|bytes| String::from_utf8(bytes).ok())
                .expect("the build deflated this text"),
            None => format!("// FERROFUSE_KERNELS left {} out of this build.\n", self.name()),
        })
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.arch())
    }
}

/// Every kernel in this build.
pub fn kernels() -> impl Iterator<Item = &'static Kernel> {
    built().filter(|kernel| !kernel.name().starts_with(ferrofuse_gpu::abi::probes::PREFIX))
}

/// [`kernels`], and the probes that the suite compares the simulator with.
pub(crate) fn built() -> impl Iterator<Item = &'static Kernel> {
    KERNELS.iter().filter(|kernel| kernel.deflated().is_some())
}
