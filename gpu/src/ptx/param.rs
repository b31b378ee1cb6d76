//! The address of a kernel's parameter, which is where the copy engine reads tensor maps.

/// The generic address of the running kernel's parameter struct.
#[derive(Clone, Copy)]
pub struct ParamAddress(pub u64);

/// `cvta.param` of the parameter of the kernel `$name`. Taking a reference in Rust would copy the struct
/// to local memory instead.
macro_rules! param_address {
    ($name:expr) => {{
        let address: u64;
        core::arch::asm!(
            concat!("mov.u64 {0}, ", $name, "_param_0; cvta.param.u64 {0}, {0};"),
            out(reg64) address,
            options(pure, nomem, nostack),
        );
        $crate::ptx::param::ParamAddress(address)
    }};
}
