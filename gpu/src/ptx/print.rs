//! Printing from a kernel, for debugging. It costs a call and local memory, which no shipped kernel may have.

use core::ffi::{CStr, c_char};

// SAFETY: the signature is that of the system call in NVIDIA's PTX interoperability guide.
unsafe extern "C" {
    fn vprintf(format: *const c_char, arguments: *const u32) -> i32;
}

/// Prints a line from each thread that gets here: `printf!(c"thread %u has %f\n", thread, sum)`.
///
/// # Safety
/// The format has a conversion for each argument: `%u`, `%d` or `%x` for 32 bits, `%llu` or `%llx` for a
/// `u64`, and `%f`, `%e` or `%g` for an `f32`.
macro_rules! printf {
    ($format:expr $(, $argument:expr)* $(,)?) => {
        $crate::ptx::print::print($format, &[$($crate::ptx::print::Argument::from($argument)),*])
    };
}

/// A value as C passes it to `printf`.
#[derive(Clone, Copy)]
pub enum Argument {
    Word(u32),
    Long(u64),
}

impl From<u32> for Argument {
    #[inline(always)]
    fn from(value: u32) -> Self {
        Self::Word(value)
    }
}

impl From<i32> for Argument {
    #[inline(always)]
    fn from(value: i32) -> Self {
        Self::Word(value as u32)
    }
}

impl From<u64> for Argument {
    #[inline(always)]
    fn from(value: u64) -> Self {
        Self::Long(value)
    }
}

impl From<f32> for Argument {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self::Long((value as f64).to_bits())
    }
}

/// `vprintf`, which takes its arguments one after the other, each aligned to its size.
///
/// # Safety
/// As for `printf!`. No argument takes more than 8 bytes, padding included, so all fit.
#[inline(always)]
pub unsafe fn print<const N: usize>(format: &'static CStr, arguments: &[Argument; N]) {
    let mut packed = [0u64; N];
    let (words, mut next) = (packed.as_mut_ptr().cast::<u32>(), 0);
    for i in 0..N {
        match arguments[i] {
            Argument::Word(value) => {
                words.add(next).write(value);
                next += 1;
            }
            Argument::Long(value) => {
                next += next % 2;
                words.add(next).cast::<u64>().write(value);
                next += 2;
            }
        }
    }
    vprintf(format.as_ptr(), words);
}
