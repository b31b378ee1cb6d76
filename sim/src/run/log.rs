//! Logs a cluster's accesses to global memory, and what orders them against other blocks. [`crate::races`] judges
//! them once the launch has ended.

use std::array::from_fn;

use super::cluster::Cluster;
use super::finding::At;
use crate::global::is_global;
use crate::lanes::lanes;
use crate::lock;
use crate::program::Ordering;
use crate::races::{Access, Knowledge, Mode, Origin, Run, Signal, Waits};

/// One CPU thread's log, for all the clusters that it runs.
#[derive(Default)]
pub struct Log {
    pub accesses: Vec<Access>,
    pub waits: Waits,
    /// The bytes that the current instruction has touched so far, from `base`.
    runs: Vec<Run>,
    base: u64,
    /// For each instruction, where its entries in `latest` end, or 0 if it has none yet.
    sites: Vec<u32>,
    /// For each instruction and warp, the index of its latest access.
    latest: Vec<usize>,
    /// The signal that the cluster read last, and one that stands for all that it has read.
    pub received: [u32; 2],
}

impl Cluster<'_> {
    /// Adds bytes, which start with those of the first lane of `at`, to the current instruction's access.
    #[inline]
    pub fn log_run(&mut self, at: At, address: u64, len: usize) {
        if !self.grid.options.checks || len == 0 {
            return;
        }
        let Log { runs, base, .. } = &mut self.log;
        if runs.is_empty() {
            *base = address;
        }
        let run = Run { offset: address.wrapping_sub(*base), len: len as u64, lane: at.first() as u8 };
        match runs.last_mut() {
            Some(last) if last.lane == run.lane && last.offset.wrapping_add(last.len) == run.offset => {
                last.len += run.len;
            }
            _ => runs.push(run),
        }
    }

    /// Ends the current instruction's access, in which each lane touched `lane_bytes`, or else whole runs.
    #[inline]
    pub fn log_access(&mut self, at: At, mode: Mode, lane_bytes: usize) {
        if !self.log.runs.is_empty() {
            self.file_runs(at, mode, lane_bytes as u8);
            self.log.runs.clear();
        }
    }

    fn file_runs(&mut self, at: At, mode: Mode, lane_bytes: u8) {
        let warp = &self.warps[at.warp];
        let origin = Origin {
            block: self.block_number(warp.block),
            warp: warp.index as u8,
            pc: at.pc,
            lane_bytes,
            waited: self.has_waited(at.warp),
            epoch: self.blocks[warp.block].epoch,
            knowledge: self.knowledge(at.warp),
        };
        let Log { accesses, runs, base, sites, latest, .. } = &mut self.log;
        sites.resize(self.grid.program.instructions.len(), 0);
        let site = &mut sites[at.pc as usize];
        if *site == 0 {
            latest.resize(latest.len() + self.warps.len(), usize::MAX);
            *site = latest.len() as u32;
        }
        let latest = &mut latest[*site as usize - 1 - at.warp];
        let runs = match accesses.get_mut(*latest).filter(|earlier| *earlier.runs == **runs) {
            Some(earlier) => {
                if (earlier.mode, &earlier.origin) == (mode, &origin) && earlier.repeat_at(*base) {
                    return;
                }
                earlier.runs.clone()
            }
            None => runs.as_slice().into(),
        };
        *latest = accesses.len();
        accesses.push(Access::once(mode, origin, runs, *base));
    }

    fn knowledge(&self, warp: usize) -> Knowledge {
        let clock = &self.warps[warp].clock;
        Knowledge {
            epochs: from_fn(|rank| clock.get(self.agents.block(rank))),
            signal: clock.get(self.agents.signals()),
        }
    }

    /// Whether the warp is ordered after a `griddepcontrol.wait`.
    pub fn has_waited(&self, warp: usize) -> bool {
        self.warps[warp].clock.get(self.agents.launch_ahead()) > 0
    }

    /// Starts a new epoch of the warp's block. Whoever learns what the warp now knows is ordered after the old one.
    pub fn release(&mut self, warp: usize) {
        let warp = &mut self.warps[warp];
        let block = &mut self.blocks[warp.block];
        block.epoch += 1;
        warp.clock.advance(self.agents.block(warp.block), block.epoch);
    }

    /// Sends the signals of a strong write before it, so that no other CPU thread can see the value without them.
    pub fn begin_write(&mut self, at: At, ordering: Ordering, addresses: &[u64; 32]) {
        if !ordering.strong {
            return;
        }
        if ordering.releases {
            self.release(at.warp);
        }
        let rank = self.warps[at.warp].block;
        let (block, epoch) = (self.block_number(rank), self.blocks[rank].epoch);
        for address in self.signalled(at, addresses) {
            lock(&self.grid.signals)
                .send(address, Signal { block, epoch, knowledge: self.knowledge(at.warp) });
        }
    }

    /// Comes after a strong read, which counts as an acquire whatever its memory order.
    pub fn receive_signals(&mut self, at: At, addresses: &[u64; 32]) {
        for address in self.signalled(at, addresses) {
            let (mut signals, [last, all]) = (lock(&self.grid.signals), &mut self.log.received);
            let signal = signals.at(address);
            if signal != 0 {
                if signal != *last {
                    (*last, *all) = (signal, signals.join(signal, *all));
                }
                self.warps[at.warp].clock.advance(self.agents.signals(), *all);
            }
        }
    }

    /// The different global addresses among those of `at`, or none if races are not looked for.
    fn signalled(&self, at: At, addresses: &[u64; 32]) -> Vec<u64> {
        let watched = |&address: &u64| self.grid.options.checks && is_global(address);
        let mut found: Vec<u64> = lanes(at.mask).map(|lane| addresses[lane]).filter(watched).collect();
        found.dedup();
        found
    }

    /// Ends the access of a store or an atomic. A new epoch keeps its signal from covering anything later.
    pub fn log_write(&mut self, at: At, Ordering { strong, .. }: Ordering, lane_bytes: usize) {
        let has_signalled = strong && !self.log.runs.is_empty();
        self.log_access(at, Mode { writes: true, strong }, lane_bytes);
        self.blocks[self.warps[at.warp].block].epoch += u32::from(has_signalled);
    }

    /// Notes whether a block that has exited holds the next launch back until the launch ahead has ended.
    pub fn log_exit(&mut self, rank: usize) {
        let (block, waits) = (&self.blocks[rank], &mut self.log.waits);
        let waited = block.exit_clock.get(self.agents.launch_ahead()) > 0;
        waits.before_end |= waited;
        waits.before_trigger |= waited && !block.triggered_early;
    }
}
