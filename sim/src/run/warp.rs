//! A warp: its registers, and where each of its lanes stands.

use super::blackwell::Issued;
use super::bytes::Bytes;
use super::clock::Clock;
use super::finding::At;
use super::queue::WorkQueue;
use super::registers::Registers;
use crate::lanes::Mask;
use crate::program::{Pc, Program, Queue};

/// What keeps lanes at their instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// These other lanes must come to the same instruction.
    Lanes(Mask),
    /// These lanes must come to any `bar.warp.sync`.
    WarpSync(Mask),
    Mbarrier(usize),
    Barrier(usize),
    ClusterBarrier,
    /// The other warps of the warpgroup must come to the same `wgmma`.
    Warpgroup,
    /// `setmaxnreg` asks for more than the block has given up.
    Registers,
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Path {
    pub pc: Pc,
    pub mask: Mask,
    pub wait: Option<Wait>,
}

pub struct Warp {
    /// Its block's rank in the cluster.
    pub block: usize,
    /// Its place in its block.
    pub index: usize,
    pub registers: Registers,
    /// The local memory of each lane in turn.
    pub local: Bytes,
    pub clock: Clock,
    /// Lanes that have not exited.
    pub live: Mask,
    /// The live lanes, but for those that are executing now.
    pub paths: Vec<Path>,
    queues: [WorkQueue; 3],
    /// Its work on tensor memory.
    pub issued: Issued,
    /// The mbarrier tests that have failed since one of their barriers moved on. A test that fails twice puts its lanes to sleep.
    pub failed_tests: Vec<(Pc, usize)>,
    /// Where it has waited for `wgmma` so far, which must be where the rest of its warpgroup did.
    pub wgmma_waits: Vec<Pc>,
    pub cluster_arrivals: u32,
    pub cluster_waits: u32,
    /// Registers per thread, as `setmaxnreg` counts them.
    pub register_count: u32,
}

impl Warp {
    pub fn new(block: usize, index: usize, program: &Program) -> Self {
        Self {
            block,
            index,
            registers: Registers::new(program.slots),
            local: Bytes::new(32 * program.header.local_bytes as usize),
            clock: Clock::default(),
            live: 0,
            paths: Vec::new(),
            queues: Default::default(),
            issued: Issued::default(),
            failed_tests: Vec::new(),
            wgmma_waits: Vec::new(),
            cluster_arrivals: 0,
            cluster_waits: 0,
            register_count: 0,
        }
    }

    /// Puts `live` lanes at the start of the kernel.
    pub fn reset(&mut self, program: &Program, live: Mask, register_count: u32) {
        self.registers.reset(program.register_slots());
        self.local.reset();
        self.clock.clear();
        self.failed_tests.clear();
        self.wgmma_waits.clear();
        self.issued = Issued::default();
        self.paths = vec![Path { pc: 0, mask: live, wait: None }];
        (self.live, self.queues, self.cluster_arrivals) = (live, Default::default(), 0);
        (self.cluster_waits, self.register_count) = (0, register_count);
    }

    pub fn queue(&mut self, queue: Queue) -> &mut WorkQueue {
        &mut self.queues[queue as usize]
    }

    pub fn is_ready(&self) -> bool {
        self.paths.iter().any(|path| path.wait.is_none())
    }

    /// Takes the ready path that is furthest behind, so that lanes which branched apart tend to meet again.
    pub fn take_ready(&mut self) -> Option<Path> {
        let ready = self.paths.iter().enumerate().filter(|(_, path)| path.wait.is_none());
        let (index, _) = ready.min_by_key(|(_, path)| path.pc)?;
        Some(self.paths.swap_remove(index))
    }

    /// Makes lanes ready at `pc`, together with any that wait there.
    pub fn resume(&mut self, pc: Pc, mask: Mask) {
        match self.paths.iter_mut().find(|path| path.pc == pc) {
            _ if mask == 0 => {}
            Some(path) => *path = Path { pc, mask: path.mask | mask, wait: None },
            None => self.paths.push(Path { pc, mask, wait: None }),
        }
    }

    pub fn park(&mut self, at: At, wait: Wait) {
        self.paths.push(Path { pc: at.pc, mask: at.mask, wait: Some(wait) });
    }

    /// Lets the lanes whose wait matches try their instruction again.
    pub fn wake(&mut self, matches: impl Fn(Wait) -> bool) {
        self.paths.iter_mut().for_each(|path| _ = path.wait.take_if(|wait| matches(*wait)));
    }

    /// Forgets the failed mbarrier tests, and wakes the lanes that sleep on them.
    pub fn retry_tests(&mut self) {
        self.failed_tests.clear();
        self.wake(|wait| matches!(wait, Wait::Mbarrier(_)));
    }

    /// Moves lanes that wait for `wait` past their instruction, and returns where they were.
    pub fn release(&mut self, wait: Wait) -> Option<Path> {
        let path = self.paths.swap_remove(self.paths.iter().position(|path| path.wait == Some(wait))?);
        self.resume(path.pc + 1, path.mask);
        Some(path)
    }
}
