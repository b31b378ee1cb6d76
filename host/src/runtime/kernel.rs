//! The embedded kernels.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::OnceLock;

use ferrofuse_gpu::abi::table::{Plain, ROWS, Tiled, VARIANTS, Variant};
use ferrofuse_gpu::abi::{self, Dtype};

/// An instruction set that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// `mma.sync` and `cp.async`, for every GPU from Ampere on.
    Sm80,
    /// `wgmma` and TMA, for Hopper alone.
    Sm90a,
    /// `tcgen05` and tensor memory, for compute capability 10.0 (B200). It serves GEMMs whose operands are all NVFP4,
    /// and every other call uses the `Sm80` kernels. It has been simulated and assembled, but has never run on a GPU,
    /// so only [`Device::with_arch`](crate::Device::with_arch) selects it.
    Sm100a,
    /// Block-scaled `mma.sync`, for compute capability 12.0 (RTX 50). All that is said of `Sm100a` holds for it too.
    Sm120a,
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sm80 => "sm80",
            Self::Sm90a => "sm90a",
            Self::Sm100a => "sm100a",
            Self::Sm120a => "sm120a",
        })
    }
}

impl Arch {
    /// The same architecture as the kernel table names it.
    const fn in_table(self) -> abi::Arch {
        match self {
            Self::Sm80 => abi::Arch::Sm80,
            Self::Sm90a => abi::Arch::Sm90a,
            Self::Sm100a => abi::Arch::Sm100a,
            Self::Sm120a => abi::Arch::Sm120a,
        }
    }

    const fn from_table(arch: abi::Arch) -> Self {
        match arch {
            abi::Arch::Sm80 => Self::Sm80,
            abi::Arch::Sm90a => Self::Sm90a,
            abi::Arch::Sm100a => Self::Sm100a,
            abi::Arch::Sm120a => Self::Sm120a,
        }
    }
}

const ARCHS: usize = abi::Arch::ALL.len();

/// Each variant's deflated PTX for each architecture, where it was built.
static MODULES: [[Option<&[u8]>; ARCHS]; ROWS] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

static TEXTS: [OnceLock<String>; Kernel::COUNT] = [const { OnceLock::new() }; Kernel::COUNT];

static KERNELS: [[Kernel; ARCHS]; ROWS] = {
    let mut kernels = [const { [const { Kernel { row: 0, arch: abi::Arch::ALL[0] } }; ARCHS] }; ROWS];
    let mut index = 0;
    while index < Kernel::COUNT {
        let (row, column) = (index / ARCHS, index % ARCHS);
        kernels[row][column] = Kernel { row, arch: abi::Arch::ALL[column] };
        index += 1;
    }
    kernels
};

/// One compiled kernel.
pub struct Kernel {
    /// Its row in the kernel table.
    row: usize,
    arch: abi::Arch,
}

impl Kernel {
    pub(crate) const COUNT: usize = ROWS * ARCHS;

    /// The kernel of a row of the kernel table, if that row is compiled for `arch`.
    fn of(row: usize, arch: Arch) -> Option<&'static Self> {
        let arch = arch.in_table();
        VARIANTS[row].archs.contains(arch).then(|| &KERNELS[row][arch as usize])
    }

    /// This kernel's own number, below [`Self::COUNT`].
    pub(crate) fn index(&self) -> usize {
        self.row * ARCHS + self.arch as usize
    }

    pub(crate) fn variant(&self) -> &'static Variant {
        VARIANTS[self.row]
    }

    /// Whether it can start before the launch ahead of it has ended, as all that are built for Hopper can.
    pub(crate) fn overlaps(&self) -> bool {
        self.arch() == Arch::Sm90a
    }

    fn deflated(&self) -> Option<&'static [u8]> {
        MODULES[self.row][self.arch as usize]
    }

    /// The name of its entry point.
    pub fn name(&self) -> &'static str {
        self.variant().name
    }

    /// What it is compiled for.
    pub fn arch(&self) -> Arch {
        Arch::from_table(self.arch)
    }

    /// Its PTX.
    pub fn ptx(&self) -> &str {
        TEXTS[self.index()].get_or_init(|| match self.deflated() {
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

/// A kernel whose entry point takes a `P`. Only the kernel table can make one, from the type that it also gives to
/// the entry point, so a launch with another kernel's parameters does not compile.
pub(crate) struct TypedKernel<P> {
    kernel: &'static Kernel,
    params: PhantomData<P>,
}

impl<P> TypedKernel<P> {
    /// The build of a plain kernel for `arch`, which its row must list.
    pub fn plain(plain: Plain<P>, arch: Arch) -> Self {
        let kernel = Kernel::of(plain.row(), arch).expect("the planner asks only for what the table lists");
        Self { kernel, params: PhantomData }
    }

    /// The builds of a tiled kernel for `arch` and `dtype`, each with its tile. There may be none.
    pub fn tiled<T: Copy>(
        tiled: Tiled<P, T>,
        arch: Arch,
        dtype: Dtype,
    ) -> impl Iterator<Item = (Self, T)> + Clone {
        tiled.rows().filter(move |&(row, _)| VARIANTS[row].dtype == Some(dtype)).filter_map(
            move |(row, tile)| Some((Self { kernel: Kernel::of(row, arch)?, params: PhantomData }, tile)),
        )
    }

    /// [`Self::tiled`], for a kernel that has no element type compiled in.
    pub fn untyped_tiles<T: Copy>(tiled: Tiled<P, T>, arch: Arch) -> impl Iterator<Item = (Self, T)> + Clone {
        tiled.rows().filter_map(move |(row, tile)| {
            Some((Self { kernel: Kernel::of(row, arch)?, params: PhantomData }, tile))
        })
    }

    /// The kernel without its type, for a [`Plan`](crate::Plan) or for loading.
    pub fn untyped(self) -> &'static Kernel {
        self.kernel
    }
}

impl<P> Clone for TypedKernel<P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P> Copy for TypedKernel<P> {}

impl<P> Deref for TypedKernel<P> {
    type Target = Kernel;

    fn deref(&self) -> &Kernel {
        self.kernel
    }
}

/// Every kernel in this build.
pub fn kernels() -> impl Iterator<Item = &'static Kernel> {
    built().filter(|kernel| !kernel.name().starts_with(ferrofuse_gpu::abi::probes::PREFIX))
}

/// [`kernels`], and the probes with which the tests compare the simulator to a GPU.
pub(crate) fn built() -> impl Iterator<Item = &'static Kernel> {
    KERNELS.as_flattened().iter().filter(|kernel| kernel.deflated().is_some())
}
