//! The address of a kernel's parameter, which is where the copy engine reads tensor maps.

use core::arch::asm;
use core::mem::MaybeUninit;

/// The address of the running kernel's parameter struct, in the parameter space.
#[derive(Clone, Copy)]
pub struct ParamAddress(pub u64);

/// The [`ParamAddress`] in the kernel `$name`. Taking a reference in Rust would copy the struct to local
/// memory instead.
macro_rules! param_address {
    ($name:expr) => {{
        let address: u64;
        core::arch::asm!(concat!("mov.u64 {}, ", $name, "_param_0;"), out(reg64) address, options(pure, nomem, nostack));
        $crate::ptx::param::ParamAddress(address)
    }};
}

impl ParamAddress {
    /// `cvta.param`: the generic address of the field at `offset`.
    #[inline(always)]
    pub fn generic(self, offset: usize) -> u64 {
        let address: u64;
        // SAFETY: it only converts an address.
        unsafe {
            asm!("cvta.param.u64 {}, {};", out(reg64) address, in(reg64) self.0, options(pure, nomem, nostack))
        };
        address + offset as u64
    }

    /// `ld.param`: the field at an offset that is known only at run time. Indexing the struct in Rust would
    /// copy it to local memory, and choosing among fields would hold them all in registers.
    ///
    /// # Safety
    /// A `P`, made of whole words, lies at `offset`.
    #[inline(always)]
    pub unsafe fn read<P>(self, offset: usize) -> P {
        let mut field = MaybeUninit::<P>::uninit();
        for index in 0..size_of::<P>() / 4 {
            let word: u32;
            asm!("ld.param.u32 {}, [{}];", out(reg32) word, in(reg64) self.0 + offset as u64 + 4 * index as u64,
                options(pure, nomem, nostack));
            field.as_mut_ptr().cast::<u32>().add(index).write(word);
        }
        field.assume_init()
    }
}
