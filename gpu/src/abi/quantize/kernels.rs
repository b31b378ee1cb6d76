//! The table of the kernels that convert to and from NVFP4.

use super::*;

kernels! {
    /// Finds the largest magnitudes, from which a global scale follows.
    plain AMAX(ConvertParams) => crate::quantize::amax, {
        nvfp4_amax for All = Resources::threads(CONVERT_THREADS).ctas_per_sm(5).shared_bytes(CONVERT_SHARED_BYTES);
    }

    /// Converts dense values to NVFP4.
    plain QUANTIZE(ConvertParams) => crate::quantize::quantize, {
        nvfp4_quantize for All = Resources::threads(CONVERT_THREADS).ctas_per_sm(5).shared_bytes(CONVERT_SHARED_BYTES);
    }

    /// Converts NVFP4 to dense values.
    plain DEQUANTIZE(ConvertParams) => crate::quantize::dequantize, {
        nvfp4_dequantize for All = Resources::threads(CONVERT_THREADS).ctas_per_sm(5).shared_bytes(CONVERT_SHARED_BYTES);
    }
}
