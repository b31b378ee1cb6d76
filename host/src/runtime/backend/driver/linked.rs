//! Binds the driver's entry points at link time, to the `libcuda` that `cust` finds.

/// Declares the entry points, and `bind`, which must succeed before any of them is called.
macro_rules! entry_points {
    ($($safety:ident fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        unsafe extern "C" {
            $(pub $safety fn $name($($argument: $type),*) -> Code;)*
        }

        /// The system's loader has done it, or the process would not have started.
        pub fn bind() -> $crate::Result<()> {
            Ok(())
        }
    };
}
pub(super) use entry_points;
