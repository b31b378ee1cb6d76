//! The table of the kernel that repacks 4-bit weights.

use super::*;

kernels! {
    /// Copies NVFP4, MXFP4 or INT4 weights to the repacked layout.
    plain REPACK(RepackParams) => crate::repack::run, {
        repack_weights for All = Resources::threads(THREADS).ctas_per_sm(4);
    }
}
