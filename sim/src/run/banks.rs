//! Counts passes through shared memory's 32 banks of 4 bytes.

use std::collections::BTreeMap;

use super::cluster::Cluster;
use super::finding::At;
use crate::BankConflict;
use crate::lanes::{Mask, lanes};
use crate::program::{Pc, Program, Space, window};

#[derive(Clone, Copy, Default)]
pub struct Passes {
    taken: u64,
    ideal: u64,
}

impl Passes {
    pub fn add(&mut self, other: Self) {
        self.taken += other.taken;
        self.ideal += other.ideal;
    }
}

impl Cluster<'_> {
    /// Lanes are served in groups that ask for 128 bytes between them. A group takes as many passes as its
    /// busiest bank has different words to deliver.
    #[inline]
    pub fn count_passes(&mut self, at: At, space: Space, addresses: &[u64; 32], size: usize) {
        let Some(passes) = self.tally.passes.get_mut(at.pc as usize) else { return };
        let in_window = addresses[at.first()] / window::SIZE == window::SHARED / window::SIZE;
        if !(matches!(space, Space::Shared | Space::ClusterShared) || space == Space::Generic && in_window) {
            return;
        }
        let group = 128 / size.max(4);
        for start in (0..32).step_by(group) {
            let members = at.mask & (Mask::MAX >> (32 - group)) << start;
            // Wide accesses are aligned, so their first words clash exactly when the rest do.
            let mut words: Vec<u64> = lanes(members).map(|lane| addresses[lane] / 4).collect();
            words.sort_unstable();
            words.dedup();
            let mut load = [0; 32];
            words.iter().for_each(|word| load[(word % 32) as usize] += 1);
            passes.add(Passes { taken: load.into_iter().max().unwrap_or(0), ideal: (members != 0).into() });
        }
    }
}

/// Sums the instructions with conflicts by source line, worst first.
pub fn by_line(program: &Program, passes: &[Passes]) -> Vec<BankConflict> {
    let mut lines = BTreeMap::new();
    for (pc, passes) in passes.iter().enumerate().filter(|(_, passes)| passes.taken > passes.ideal) {
        let location = program.location(pc as Pc);
        let key = (
            location.source.clone(),
            location.trail.first().cloned(),
            location.source.is_none().then_some(pc),
        );
        let line = lines.entry(key).or_insert(BankConflict { location, passes: 0, ideal_passes: 0 });
        line.passes += passes.taken;
        line.ideal_passes += passes.ideal;
    }
    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_key(|line| std::cmp::Reverse(line.passes - line.ideal_passes));
    lines
}
