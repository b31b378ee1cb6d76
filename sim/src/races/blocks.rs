//! What orders the blocks of one launch.
//!
//! A block counts as one thread here. Its time is its epoch, which moves on whenever it releases what it has done:
//! at a fence, at the cluster's barrier, or at an mbarrier of a peer. The peers in its cluster learn of that through
//! their vector clocks. Other blocks learn of it through signals, which are strong writes that they read.

use std::collections::{HashMap, HashSet};

use super::footprint::Conflict;
use super::{Access, Work};
use crate::Error;
use crate::run::MAX_CLUSTER;

/// What a warp knows of other blocks' accesses.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Knowledge {
    /// For each rank in its cluster, the epoch before which that block's accesses are over.
    pub epochs: [u32; MAX_CLUSTER],
    /// The signal that stands for all that it has read, or 0.
    pub signal: u32,
}

/// A strong write to global memory, which passes on what its warp knew.
#[derive(Clone, Copy, Default)]
pub struct Signal {
    pub block: u64,
    /// The block's epoch at the time. Its strong accesses up to this one need no fence.
    pub epoch: u32,
    pub knowledge: Knowledge,
}

/// The signals of a launch, numbered from 1. Each leads back to those that it passes on.
#[derive(Default)]
pub struct Signals {
    nodes: Vec<Node>,
    /// The latest at each address.
    latest: HashMap<u64, u32>,
}

struct Node {
    /// `None` if it only joins its parents.
    signal: Option<Signal>,
    parents: [u32; 2],
}

/// For each block, the epochs before which its weak accesses, and its strong ones, are over.
type Horizon = HashMap<u64, [u32; 2]>;

impl Signals {
    fn add(&mut self, signal: Option<Signal>, parents: [u32; 2]) -> u32 {
        self.nodes.push(Node { signal, parents });
        self.nodes.len() as u32
    }

    /// The latest signal at `address`, or 0.
    pub fn at(&self, address: u64) -> u32 {
        self.latest.get(&address).copied().unwrap_or(0)
    }

    /// Leaves `signal` at `address`, on top of those that are there.
    pub fn send(&mut self, address: u64, signal: Signal) {
        let number = self.add(Some(signal), [self.at(address), signal.knowledge.signal]);
        self.latest.insert(address, number);
    }

    /// A signal that passes on all that these two do. Its number is above theirs.
    pub fn join(&mut self, first: u32, second: u32) -> u32 {
        self.add(None, [first, second])
    }

    fn horizon(&self, signal: u32, cluster: u64) -> Horizon {
        let (mut horizon, mut seen, mut todo) = (Horizon::new(), HashSet::from([0]), vec![signal]);
        let mut learn = |block: u64, epochs: [u32; 2]| {
            let known = horizon.entry(block).or_default();
            *known = [known[0].max(epochs[0]), known[1].max(epochs[1])];
        };
        while let Some(number) = todo.pop() {
            if !seen.insert(number) {
                continue;
            }
            let Node { signal, parents } = &self.nodes[number as usize - 1];
            todo.extend(parents);
            let Some(Signal { block, epoch, knowledge }) = *signal else { continue };
            learn(block, [0, epoch + 1]);
            for (rank, epoch) in (0..cluster).zip(knowledge.epochs) {
                learn(block - block % cluster + rank, [epoch; 2]);
            }
        }
        horizon
    }
}

/// Looks for a race between two blocks of a launch whose clusters have `cluster` blocks.
pub fn check_blocks(work: &Work, cluster: u64, signals: &Signals) -> Result<(), Error> {
    let mut horizons = HashMap::new();
    let mut precedes = |earlier: &Access, later: &Access| {
        let (block, epoch, known) = (earlier.origin.block, earlier.origin.epoch, later.origin.knowledge);
        if block / cluster == later.origin.block / cluster && epoch < known.epochs[(block % cluster) as usize]
        {
            return true;
        }
        let horizon = horizons.entry(known.signal).or_insert_with(|| signals.horizon(known.signal, cluster));
        horizon.get(&block).is_some_and(|epochs| epoch < epochs[usize::from(earlier.mode.strong)])
    };
    let races =
        |a: &Access, b: &Access| a.origin.block != b.origin.block && !precedes(b, a) && !precedes(a, b);
    let Some(Conflict { address, mut accesses }) = work.footprint.writes_met_by(&work.footprint, races)
    else {
        return Ok(());
    };
    accesses.sort_by_key(|access| std::cmp::Reverse(access.origin.block));
    Err(work.race(work, &Conflict { address, accesses }, "they are in different blocks"))
}
