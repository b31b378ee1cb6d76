//! Blackwell: tensor memory, the `tcgen05` instructions, and the block-scaled `mma.sync`.
//!
//! As with `wgmma`, each instruction takes effect when it is issued. What makes it asynchronous is that nothing is
//! ordered after it until a `tcgen05.wait`, or the arrival of a `tcgen05.commit`, has covered it.

mod descriptors;
mod memory;
mod operands;
mod pipeline;
mod scaled_mma;
mod transfer;

pub use memory::TensorMemory;
pub use operands::Operands;
pub use pipeline::Commit;

use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::shadow::{Access, Kind};
use crate::lanes::{Lanes, lanes};
use crate::program::blackwell::Tcgen05;

/// A warp's kinds of asynchronous work on tensor memory. Each is an agent, whose time counts the work.
#[derive(Clone, Copy)]
pub enum Work {
    /// Copies and MMAs, which execute in the order of their issue.
    Pipeline,
    Loads,
    Stores,
}

/// How much work a warp has issued.
#[derive(Default)]
pub struct Issued {
    counts: [u32; 3],
    /// The number of each lane's latest copy or MMA. A commit covers only its own thread's.
    latest: Lanes,
}

impl Cluster<'_> {
    pub fn tcgen05(&mut self, at: At, instruction: &Tcgen05) -> Checked {
        let mut threads = lanes(at.mask).map(|lane| at.lane(lane));
        match *instruction {
            Tcgen05::Allocate { to, columns } => self.allocate_columns(at, to, columns)?,
            Tcgen05::Free { address, columns } => self.free_columns(at, address, columns)?,
            Tcgen05::Relinquish => self.blocks[self.warps[at.warp].block].tensor_memory.relinquish(),
            Tcgen05::Load(ref transfer) => self.load_columns(at, transfer)?,
            Tcgen05::Store(ref transfer) => self.store_columns(at, transfer)?,
            Tcgen05::WaitForLoads => self.wait_for(at, Work::Loads),
            Tcgen05::WaitForStores => self.wait_for(at, Work::Stores),
            Tcgen05::Copy { to, descriptor, paired } => {
                threads.try_for_each(|at| self.copy_to_columns(at, to, descriptor, paired))?;
            }
            Tcgen05::Mma(ref mma) => threads.try_for_each(|at| self.tensor_mma(at, mma))?,
            Tcgen05::Commit { barrier, multicast } => {
                threads.try_for_each(|at| self.commit(at, barrier, multicast))?;
            }
        }
        Ok(())
    }

    /// Numbers a new piece of work, and returns its access.
    fn issue_work(&mut self, at: At, work: Work, kind: Kind) -> Access {
        let issued = &mut self.warps[at.warp].issued;
        issued.counts[work as usize] += 1;
        let time = issued.counts[work as usize];
        if let Work::Pipeline = work {
            issued.latest[at.first()] = time;
        }
        Access { time, agent: self.agents.tensor(work, at.warp), ..self.access(at, kind) }
    }

    fn wait_for(&mut self, at: At, work: Work) {
        let warp = &mut self.warps[at.warp];
        warp.clock.advance(self.agents.tensor(work, at.warp), warp.issued.counts[work as usize]);
    }
}
