//! Which launches of one call may start before the launch ahead has ended, and what they may read by then.

use std::cell::Cell;
use std::ops::Range;

use super::LaunchConfig;
use crate::Kernel;

/// A set of addresses on the stack. When its list is full it grows to a superset, and never loses an address.
#[derive(Clone, Copy, Default)]
pub(crate) struct AddressRanges {
    bounds: [(u64, u64); 12],
    len: usize,
}

impl AddressRanges {
    pub fn with(mut self, ranges: impl Iterator<Item = Range<u64>>) -> Self {
        for Range { start, end } in ranges.filter(|range| !range.is_empty()) {
            if let Some(free) = self.bounds.get_mut(self.len) {
                (*free, self.len) = ((start, end), self.len + 1);
            } else {
                let last = &mut self.bounds[self.len - 1];
                *last = (last.0.min(start), last.1.max(end));
            }
        }
        self
    }

    fn meets(&self, range: &Range<u64>) -> bool {
        self.bounds[..self.len].iter().any(|&(start, end)| start.max(range.start) < end.min(range.end))
    }
}

/// What the launches of one call know of the launch ahead of them.
pub(crate) struct Overlap {
    /// What the call itself can write.
    written: AddressRanges,
    /// What the work before the call can write, if the call's first launch may overlap that work.
    written_ahead: Option<AddressRanges>,
    /// Whether calls on this stream overlap each other.
    across_calls: bool,
    has_launched: Cell<bool>,
}

impl Overlap {
    pub fn new(written: AddressRanges, written_ahead: Option<AddressRanges>, across_calls: bool) -> Self {
        Self { written, written_ahead, across_calls, has_launched: Cell::new(false) }
    }

    pub fn has_launched(&self) -> bool {
        self.has_launched.get()
    }

    /// Whether the next launch may overlap the one ahead.
    pub(super) fn is_allowed(&self) -> bool {
        self.has_launched() || self.written_ahead.is_some()
    }

    pub(super) fn may_read_early(&self, range: &Range<u64>) -> bool {
        // A later launch of the call starts only when the first has waited for everything before the call.
        let is_settled =
            self.has_launched() || self.written_ahead.as_ref().is_some_and(|ahead| !ahead.meets(range));
        is_settled && !self.written.meets(range)
    }

    /// `config` as the next launch takes it.
    pub(super) fn next_launch(&self, kernel: &Kernel, config: &LaunchConfig) -> LaunchConfig {
        let dependent = config.dependent || kernel.overlaps() && self.is_allowed();
        self.has_launched.set(true);
        LaunchConfig { dependent, shares_sms: self.across_calls && kernel.overlaps(), ..*config }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_list_loses_no_address() {
        let range = |index: u64| 100 * (index * 7 % 40)..100 * (index * 7 % 40) + 10;
        for count in 0..40 {
            let ranges = AddressRanges::default().with((0..count).map(range));
            assert!(
                (0..count)
                    .map(range)
                    .all(|it| ranges.meets(&(it.end - 1..it.end)) && ranges.meets(&(it.start..it.start + 1)))
            );
            assert!(count > 12 || (0..40).map(range).all(|it| !ranges.meets(&(it.end..it.end + 90))));
        }
    }
}
