//! Remembers the last few results of a pure function. A model repeats the same few shapes in every layer,
//! and pricing all variants would otherwise be most of a call's cost on the host.

use std::cell::RefCell;
use std::thread::LocalKey;

use crate::Result;

const ENTRIES: usize = 16;

/// Meant to be thread-local, so that it needs no lock.
pub(crate) struct Memo<K, V> {
    entries: [Option<(K, V)>; ENTRIES],
    oldest: usize,
}

impl<K: Copy + PartialEq, V: Copy> Memo<K, V> {
    pub const fn new() -> RefCell<Self> {
        RefCell::new(Self { entries: [None; ENTRIES], oldest: 0 })
    }

    /// `function(&key)`, from memory if it is there.
    pub fn recall(
        memo: &'static LocalKey<RefCell<Self>>,
        key: K,
        function: fn(&K) -> Result<V>,
    ) -> Result<V> {
        let known = memo.with_borrow(|memo| {
            memo.entries.iter().flatten().find(|entry| entry.0 == key).map(|entry| entry.1)
        });
        // Overrides change the function from one call to the next.
        if let Some(value) = known.filter(|_| !cfg!(feature = "tuning")) {
            return Ok(value);
        }
        let value = function(&key)?;
        memo.with_borrow_mut(|memo| {
            memo.entries[memo.oldest] = Some((key, value));
            memo.oldest = (memo.oldest + 1) % ENTRIES;
        });
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_each_key_its_own_value_while_entries_are_replaced() {
        thread_local!(static SQUARES: RefCell<Memo<u32, u32>> = const { Memo::new() });
        for key in (0..200).map(|i| i * 7 % 23).chain([3, 3, 4, 3]) {
            assert_eq!(Memo::recall(&SQUARES, key, |key| Ok(key * key)).unwrap(), key * key);
        }
    }
}
