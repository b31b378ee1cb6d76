//! The table of the probes.

use super::*;

kernels! {
    plain INTEGER(ProbeParams) => crate::probes::arithmetic::integer, {
        probe_integer for All = Resources::threads(THREADS).shared_bytes(BYTES);
    }
    plain FLOAT(ProbeParams) => crate::probes::arithmetic::float, {
        probe_float for All = Resources::threads(THREADS).shared_bytes(BYTES);
    }
    plain EXCHANGE(ProbeParams) => crate::probes::movement::exchange, {
        probe_exchange for All = Resources::threads(THREADS).shared_bytes(BYTES);
    }
    plain MEMORY(ProbeParams) => crate::probes::movement::memory, {
        probe_memory for All = Resources::threads(THREADS).shared_bytes(BYTES);
    }
    plain TENSOR_COPIES(ProbeParams) => crate::probes::movement::tensor_copies, {
        probe_tensor_copies for Sm90a = Resources::threads(THREADS).shared_bytes(BYTES);
    }
    plain WARP_PRODUCT(ProbeParams) => crate::probes::matrix::warp_product, {
        probe_warp_product for All = Resources::threads(THREADS).shared_bytes(BYTES);
    }
    plain WARPGROUP_PRODUCT(ProbeParams) => crate::probes::matrix::warpgroup_product, {
        probe_warpgroup_product for Sm90a = Resources::threads(THREADS).shared_bytes(BYTES);
    }
    plain PRINT(ProbeParams) => crate::probes::print, {
        probe_print for All = Resources::threads(THREADS).shared_bytes(BYTES);
    }
}
