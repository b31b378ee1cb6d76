//! A finished launch, copy or fill, and the report of a race that involves it.

use super::footprint::Conflict;
use super::{Access, Footprint};
use crate::global::allocation_base;
use crate::run::unflatten;
use crate::{Error, Fault, Module, Report};

pub enum Actor {
    Kernel {
        module: Module,
        grid: [u32; 3],
        block: [u32; 3],
    },
    /// The call that was made, such as "a fill".
    Host(&'static str),
}

pub struct Work {
    pub actor: Actor,
    pub footprint: Footprint,
}

impl Work {
    fn name(&self) -> &str {
        match &self.actor {
            Actor::Kernel { module, .. } => module.name(),
            Actor::Host(call) => call,
        }
    }

    /// A report, with no message yet, that blames the thread which touched `address` in `access`.
    fn blame(&self, access: &Access, address: u64) -> Option<Report> {
        let Actor::Kernel { module, grid, block } = &self.actor else { return None };
        Some(Report {
            fault: Fault::Race,
            kernel: module.name().to_owned(),
            block: unflatten(access.origin.block, *grid),
            thread: unflatten(32 * u64::from(access.origin.warp) + access.lane_at(address), *block),
            location: module.0.location(access.origin.pc),
            message: String::new(),
            related: Vec::new(),
            between_blocks: false,
        })
    }

    /// The error for a conflict between this work and `other`, which can meet because of `reason`.
    pub(super) fn race(&self, other: &Self, conflict: &Conflict<'_>, reason: &str) -> Error {
        let Conflict { address, accesses: [ours, theirs] } = *conflict;
        let base = allocation_base(address);
        let message = format!(
            "nothing orders the {} by {} and the {} by {} of byte {} of the allocation at {base:#x}: {reason}",
            ours.mode.noun(),
            self.name(),
            theirs.mode.noun(),
            other.name(),
            address - base,
        );
        match (self.blame(ours, address), other.blame(theirs, address)) {
            (Some(report), Some(Report { block, thread, location, .. })) => {
                let role = format!("the other access was issued by thread {thread:?} of block {block:?} in");
                let (related, between_blocks) = (vec![(role, location)], std::ptr::eq(self, other));
                Error::Fault(Box::new(Report { message, related, between_blocks, ..report }))
            }
            (Some(report), None) | (None, Some(report)) => {
                Error::Fault(Box::new(Report { message, ..report }))
            }
            (None, None) => Error::Race(message),
        }
    }
}
