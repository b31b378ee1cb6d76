//! The work list: what each CTA does when sequences differ in length, as `attention_prepare` writes it down.

use super::Splitting;
use crate::abi::Divisor;

params! {
    /// One of the splits that a sequence's keys are cut into: its index in the low half, their count in the high.
    pub struct Split(u32);

    /// One split of the keys, for one tile of a sequence's queries. The same item serves every head.
    pub struct Item {
        pub batch: u32,
        pub q_start: u32,
        /// Zero marks the end of a list.
        pub q_len: u32,
        /// It means nothing if the keys are paged.
        pub k_start: u32,
        pub k_len: u32,
        /// Which of the sequence's query tiles.
        pub tile: u32,
        pub split: Split,
        /// Where the sequence's partial results begin, in tokens. They are laid out as `[split, token, head]`.
        pub first_partial: u32,
    }

    /// How persistent CTAs share out a list. After each task a CTA draws a ticket, which names its next task.
    pub struct Tickets {
        /// The tickets drawn so far. Whoever draws the last one sets it back to zero, for the list's next use.
        pub drawn: u32,
        /// The items in the list.
        pub items: u32,
    }

    /// Where one attention kernel's list lies, and how sequences are cut into its items.
    pub struct WorkList {
        /// The addresses of the [`Item`]s and of the [`Tickets`].
        pub items: u64,
        pub tickets: u64,
        /// Room for items. Zero if the list is not in use.
        pub capacity: u32,
        /// Query heads that share the rows of a tile.
        pub packing: u32,
        pub tile_rows: Divisor,
        pub padding: u32,
        pub splitting: Splitting,
    }
}

impl Split {
    /// All of a sequence's keys.
    pub const WHOLE: Self = Self::new(0, 1);

    /// Both numbers are below 2^16.
    #[inline(always)]
    pub const fn new(index: u32, count: u32) -> Self {
        Self(index | count << 16)
    }

    #[inline(always)]
    pub const fn index(self) -> u32 {
        self.0 & 0xffff
    }

    #[inline(always)]
    pub const fn count(self) -> u32 {
        self.0 >> 16
    }
}

impl Item {
    /// The end of a list.
    pub const END: Self = Self::from_words([[0; 4]; 2]);

    #[inline(always)]
    pub const fn from_words(
        [[batch, q_start, q_len, k_start], [k_len, tile, split, first_partial]]: [[u32; 4]; 2],
    ) -> Self {
        Self { batch, q_start, q_len, k_start, k_len, tile, split: Split(split), first_partial }
    }

    #[inline(always)]
    pub const fn to_words(self) -> [[u32; 4]; 2] {
        [
            [self.batch, self.q_start, self.q_len, self.k_start],
            [self.k_len, self.tile, self.split.0, self.first_partial],
        ]
    }
}

impl WorkList {
    /// For a kernel that no sequence with queries can be sent to.
    pub const UNUSED: Self = Self {
        items: 0,
        tickets: 0,
        capacity: 0,
        packing: 1,
        tile_rows: Divisor::new(1),
        padding: 0,
        splitting: Splitting::fixed(1),
    };
}
