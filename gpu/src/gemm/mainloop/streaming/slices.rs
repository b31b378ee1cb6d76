//! The tokens in shared memory. A *slice* is what one step along K needs of them: a TMA box of the tokens, and one of the
//! norm's weights if there are any. Each is one panel after another, with a swizzled row of 128 bytes for each token.

use core::marker::PhantomData;
use core::mem::offset_of;

use super::stage::{chunk_of_run, first_element};
use super::tokens::Tokens;
use crate::abi::gemm::{StreamingLayout, StreamingParams};
use crate::abi::swizzle::{self, PANEL_COLUMNS, PANEL_ROW_BYTES};
use crate::gemm::format::WeightFormat;
use crate::ptx::param::ParamAddress;
use crate::ptx::tma;
use crate::ptx::warp::lane_id;

const TOKEN_MAP: usize = offset_of!(StreamingParams, tokens);
const NORM_MAP: usize = offset_of!(StreamingParams, norm_weights);

/// Has TMA fetch the maps that slices are loaded by.
///
/// # Safety
/// `maps` is the address of the kernel's parameters.
#[inline(always)]
pub unsafe fn prefetch_maps(maps: ParamAddress, normalizes: bool) {
    // SAFETY: those are the parameters' tensor maps.
    unsafe {
        tma::prefetch_map(maps.generic(TOKEN_MAP));
        if normalizes {
            tma::prefetch_map(maps.generic(NORM_MAP));
        }
    }
}

#[derive(Clone, Copy)]
pub struct Slice {
    pub layout: StreamingLayout,
    pub address: u32,
}

impl Slice {
    #[inline(always)]
    fn norm_weights(self) -> u32 {
        self.address + self.layout.token_bytes()
    }

    /// Where a chunk of 16 bytes of a panel lies, for a token and for the norm's weights.
    #[inline(always)]
    pub fn chunks(self, token: u32, panel: u32, chunk: u32) -> [u32; 2] {
        [
            self.address + swizzle::offset(PANEL_ROW_BYTES, panel * self.layout.token_rows + token, chunk),
            self.norm_weights() + swizzle::offset(PANEL_ROW_BYTES, panel, chunk),
        ]
    }

    /// Starts loading the tokens from `first_panel` on.
    ///
    /// # Safety
    /// Launched as planned, and earlier launches have ended. One thread calls it, the slice is free, and the barrier
    /// `full` expects the box.
    #[inline(always)]
    pub unsafe fn load_tokens(self, maps: ParamAddress, first_panel: u32, full: u32) {
        // SAFETY: TMA keeps within the map, and always delivers a whole box.
        unsafe { tma::load_3d(self.address, maps.generic(TOKEN_MAP), [0, 0, first_panel], full) }
    }

    /// The same for the norm's weights.
    ///
    /// # Safety
    /// As [`Self::load_tokens`], but the launch ahead may still run if it does not write them. The layout has a norm.
    #[inline(always)]
    pub unsafe fn load_norm_weights(self, maps: ParamAddress, first_panel: u32, full: u32) {
        // SAFETY: as above.
        unsafe { tma::load_3d(self.norm_weights(), maps.generic(NORM_MAP), [0, 0, first_panel], full) }
    }
}

/// Where a lane's runs of its tokens and of the norm's weights lie in a slice.
pub struct SliceReader<F, const G: usize> {
    tokens: [u32; G],
    norm_weights: u32,
    format: PhantomData<F>,
}

impl<F: WeightFormat, const G: usize> SliceReader<F, G> {
    /// This lane's reader of one segment. Tokens past the last repeat it.
    ///
    /// # Safety
    /// The segment is within the layout. The result is given only slices that have arrived, and are not being written.
    #[inline(always)]
    pub unsafe fn new(layout: StreamingLayout, segment: u32) -> Self {
        let (k, slice) = (first_element::<F>(segment), Slice { layout, address: 0 });
        let of = |token: u32| slice.chunks(token, k / PANEL_COLUMNS, k % PANEL_COLUMNS / 8);
        let mut tokens = [0; G];
        for group in 0..G {
            tokens[group] = of((8 * group as u32 + lane_id() / 4).min(layout.tokens - 1))[0];
        }
        Self { tokens, norm_weights: of(0)[1], format: PhantomData }
    }

    #[inline(always)]
    pub fn tokens(&self, slice: Slice, first_piece: u32) -> Tokens<F, G> {
        // SAFETY: the contract of `new`.
        Tokens::read(first_piece, |group, chunk| unsafe {
            chunk_of_run(slice.address + self.tokens[group], chunk)
        })
    }

    /// Only if the layout has a norm.
    #[inline(always)]
    pub fn norm_weights(&self, slice: Slice, first_piece: u32) -> Tokens<F, 1> {
        // SAFETY: the contract of `new`.
        Tokens::read(first_piece, |_, chunk| unsafe {
            chunk_of_run(slice.address + self.norm_weights, chunk)
        })
    }
}
