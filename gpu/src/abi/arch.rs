//! The architectures that kernels are compiled for.

macro_rules! architectures {
    ($($(#[$doc:meta])* $arch:ident { target: $target:literal, ptx_version: $ptx_version:literal })+) => {
        /// An instruction set that kernels are compiled for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Arch {
            $($(#[$doc])* $arch,)+
        }

        impl Arch {
            /// Every architecture, in the order of its `as usize`.
            pub const ALL: &[Self] = &[$(Self::$arch),+];

            $(
                /// The architecture of this compilation, which the build gives as `--cfg gpu_arch`.
                #[cfg(gpu_arch = $target)]
                pub const CURRENT: Self = Self::$arch;
            )+

            /// The name that PTX and its tools use.
            pub const fn target(self) -> &'static str {
                match self {
                    $(Self::$arch => $target,)+
                }
            }

            /// The version of the PTX ISA that its modules declare, which sets the oldest driver that loads them.
            pub const fn ptx_version(self) -> &'static str {
                match self {
                    $(Self::$arch => $ptx_version,)+
                }
            }
        }
    };
}

architectures! {
    /// Every GPU from Ampere on.
    Sm80 { target: "sm_80", ptx_version: "8.4" }
    /// Hopper alone.
    Sm90a { target: "sm_90a", ptx_version: "8.4" }
    /// Blackwell with tensor memory, such as the B200.
    Sm100a { target: "sm_100a", ptx_version: "8.8" }
    /// Blackwell without it, such as the RTX 50 series.
    Sm120a { target: "sm_120a", ptx_version: "8.8" }
}

/// A set of architectures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Archs(u32);

impl Archs {
    /// Those that have every operation. Blackwell has only its own GEMM, and runs the `Sm80` kernels for the rest.
    pub const ALL: Self = Self::of(&[Arch::Sm80, Arch::Sm90a]);

    pub const fn of(archs: &[Arch]) -> Self {
        match archs {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first as u32 | Self::of(rest).0),
        }
    }

    pub const fn contains(self, arch: Arch) -> bool {
        self.0 & 1 << arch as u32 != 0
    }
}

/// The set that a row of the kernel table writes as `All`, or as `Sm80 | Sm90a`.
macro_rules! archs {
    (All) => {
        $crate::abi::Archs::ALL
    };
    ($($arch:ident)|+) => {
        $crate::abi::Archs::of(&[$($crate::abi::Arch::$arch),+])
    };
}
