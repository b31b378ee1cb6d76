//! Where the 16-byte chunks of a tile lie in shared memory.

/// Bytes in a row of a panel: 64 elements, the span of the widest swizzle.
pub const PANEL_ROW_BYTES: u32 = 128;
/// Elements in a row of a panel.
pub const PANEL_COLUMNS: u32 = 64;

/// The byte offset of chunk `chunk` of row `row`, in rows of `pitch` bytes (32, 64 or 128), as TMA and
/// wgmma swizzle them. Eight successive rows of one chunk fall in different banks.
#[inline(always)]
pub const fn offset(pitch: u32, row: u32, chunk: u32) -> u32 {
    row * pitch + ((chunk * 16) ^ ((row * pitch / 8) & (pitch - 16)))
}

/// Bytes of a tile that is stored as whole panels side by side.
#[inline(always)]
pub const fn tile_bytes(rows: u32, columns: u32) -> u32 {
    rows * columns.div_ceil(PANEL_COLUMNS) * PANEL_ROW_BYTES
}

/// The width of the TMA boxes that cover `columns` 16-bit elements: the widest swizzle that divides them.
#[inline(always)]
pub const fn box_columns(columns: u32) -> u32 {
    1 << (columns | PANEL_COLUMNS).trailing_zeros()
}

#[cfg(test)]
mod tests {
    use super::offset;

    #[test]
    fn permutes_each_row_and_spreads_each_column_over_all_banks() {
        for pitch in [32, 64, 128] {
            for row in 0..64 {
                let seen = (0..pitch / 16)
                    .fold(0, |seen, c| seen | 1 << (offset(pitch, row, c) / 16 - row * pitch / 16));
                assert_eq!(seen, (1 << (pitch / 16)) - 1);
            }
            for (first, chunk) in (0..64).step_by(8).flat_map(|r| (0..pitch / 16).map(move |c| (r, c))) {
                let banks = (first..first + 8)
                    .fold(0, |seen, row| seen | 1 << (offset(pitch, row, chunk) % 128 / 16));
                assert_eq!(banks, 0xff);
            }
        }
    }
}
