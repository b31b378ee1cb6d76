//! Programmatic dependent launch. Launches run one after another here, so what is checked is that a kernel
//! which may overlap the one ahead of it leaves that one's memory alone until `griddepcontrol.wait`.

use super::cluster::Cluster;
use super::finding::{At, Checked};
use super::shadow::Kind;
use crate::Fault;
use crate::global::Allocation;

/// A launch's number on its chip, counted from 1.
#[derive(Clone, Copy)]
pub struct Turn {
    pub number: u64,
    /// The number of the launch that it may overlap.
    pub overlaps: Option<u64>,
}

impl Cluster<'_> {
    /// Notes that the launch reads or writes an allocation.
    #[inline]
    pub fn use_allocation(&self, at: At, allocation: &Allocation, kind: Kind) -> Checked {
        let Turn { number, overlaps } = self.grid.turn;
        let writes = kind == Kind::Write;
        if let Some(ahead) = overlaps
            && self.warps[at.warp].clock.get(self.agents.launch_ahead()) == 0
            && (allocation.writers.has(ahead) || writes && allocation.readers.has(ahead))
        {
            let message = "before `griddepcontrol.wait`, it touches an allocation that the launch ahead uses";
            return Err(at.fault(Fault::Race, message));
        }
        if writes { &allocation.writers } else { &allocation.readers }.add(number);
        Ok(())
    }
}
