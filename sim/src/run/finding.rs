//! A fault as the interpreter knows it, before it is put in a user's terms.

use crate::Fault;
use crate::lanes::{Mask, first};
use crate::program::Pc;

/// Some lanes of a warp at an instruction. Warps are numbered through the cluster.
#[derive(Clone, Copy)]
pub struct At {
    pub warp: usize,
    pub pc: Pc,
    pub mask: Mask,
}

pub struct Finding {
    pub fault: Fault,
    /// The first of its lanes is blamed.
    pub at: At,
    pub message: String,
    pub related: Vec<(String, Pc)>,
}

pub type Checked<T = ()> = Result<T, Box<Finding>>;

impl At {
    /// The same, for one lane alone.
    pub fn lane(self, lane: usize) -> Self {
        Self { mask: 1 << lane, ..self }
    }

    pub fn first(self) -> usize {
        first(self.mask)
    }

    #[cold]
    pub fn fault(self, fault: Fault, message: impl Into<String>) -> Box<Finding> {
        Box::new(Finding { fault, at: self, message: message.into(), related: Vec::new() })
    }

    /// Requires `address`, which is `what`, to be a multiple of `align`, a power of two.
    #[inline]
    pub fn aligned(self, what: &str, address: u64, align: usize) -> Checked {
        if address & (align as u64 - 1) == 0 {
            return Ok(());
        }
        Err(self.fault(Fault::Misaligned, format!("{what} {address:#x} is not a multiple of {align}")))
    }
}

impl Finding {
    /// Names another instruction that is involved, with its role.
    pub fn with(mut self: Box<Self>, role: impl Into<String>, pc: Pc) -> Box<Self> {
        self.related.push((role.into(), pc));
        self
    }
}
