//! The embedded kernels.

use std::fmt;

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

/// One compiled kernel.
#[derive(Debug)]
pub struct Kernel {
    index: usize,
    name: &'static str,
    arch: Arch,
    ptx: &'static str,
}

static KERNELS: [Kernel; Kernel::COUNT] = [];

impl Kernel {
    pub(crate) const COUNT: usize = 0;

    /// This kernel's own number, below [`Self::COUNT`].
    pub(crate) fn index(&self) -> usize {
        self.index
    }

    /// The name of its entry point.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What it is compiled for.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Its PTX.
    pub fn ptx(&self) -> &str {
        self.ptx
    }
}

/// Every kernel in this build.
pub fn kernels() -> impl Iterator<Item = &'static Kernel> {
    KERNELS.iter()
}
