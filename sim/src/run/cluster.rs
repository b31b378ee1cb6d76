//! The blocks of one cluster, and the order in which their warps and copies run.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;

use super::banks::Passes;
use super::barrier::{ClusterBarrier, NamedBarrier};
use super::blackwell::{Commit, Operands, TensorMemory};
use super::bulk::BulkLoad;
use super::bytes::Bytes;
use super::clock::{Agents, Clock};
use super::copy::Copied;
use super::finding::{At, Checked, Finding};
use super::grid::Grid;
use super::log::Log;
use super::mbarrier::Mbarrier;
use super::mma::{Left, Right};
use super::shadow::{Access, Shadow};
use super::warp::Warp;
use crate::global::Allocation;
use crate::lanes::{Lanes, mask_of};
use crate::program::{Preset, RANK_SHIFT, SHARED_START};
use crate::{Completion, Report};

/// The most instructions in a time slice. Few enough that a race is met before its effects are.
const SLICE: u32 = 512;
/// Work in flight completes within this many rounds even if some warp never stops, as when it spins on a flag.
const PATIENCE: u32 = 256;

pub struct Block {
    pub shared: Bytes,
    pub shadow: Shadow,
    pub tensor_memory: TensorMemory,
    pub barriers: [NamedBarrier; 16],
    pub live_warps: usize,
    /// Registers per thread that `setmaxnreg` has given up, summed over warps.
    pub spare_registers: u32,
    /// All that its warps knew when they exited.
    pub exit_clock: Clock,
    /// The latest access by each peer and each bulk load. The block must outlast them.
    pub visits: Vec<Access>,
    /// Dates its accesses to global memory.
    pub epoch: u32,
    /// Whether a warp has triggered the dependent launch with no `griddepcontrol.wait` before it.
    pub triggered_early: bool,
}

/// Asynchronous work that ends by signalling an mbarrier.
pub enum InFlight {
    Load(Box<BulkLoad>),
    Commit(Box<Commit>),
    /// The lanes of `at` arrive once their `cp.async` copies up to this number are done.
    Arrival {
        at: At,
        copies: u32,
    },
}

/// What clusters have done, for the launch's outcome.
#[derive(Default)]
pub struct Tally {
    pub instructions: u64,
    /// Since it was last passed on to the progress report.
    pub flops: u64,
    /// For each instruction, if bank conflicts are counted.
    pub passes: Vec<Passes>,
    /// By cluster.
    pub printed: Vec<(u64, String)>,
}

/// One CPU thread's state, which it uses for one cluster after another.
pub struct Cluster<'a> {
    pub grid: &'a Grid<'a>,
    /// Its number in the grid.
    pub index: u64,
    pub agents: Agents,
    pub blocks: Vec<Block>,
    pub warps: Vec<Warp>,
    pub mbarriers: Vec<Mbarrier>,
    pub barrier: ClusterBarrier,
    /// Each with the index of its mbarrier.
    pub in_flight: VecDeque<(usize, InFlight)>,
    pub tally: Tally,
    pub log: Log,
    /// The allocation that was found last, which the next access most likely wants too.
    pub recent: Cell<Option<&'a Allocation>>,
    /// Storage that is used again: for `cp.async`, and for the operands of `mma.sync`.
    #[expect(clippy::vec_box, reason = "the boxes move between here and the warps' queues")]
    pub landed_copies: Vec<Box<Copied>>,
    pub operands: (Left, Right),
    /// The same for Blackwell's MMAs.
    pub wide_operands: Operands,
    /// The state of the random schedule, if there is one.
    random: Option<u64>,
}

impl<'a> Cluster<'a> {
    pub fn new(grid: &'a Grid<'a>) -> Self {
        let (blocks, per_block) = (grid.launch.cluster as usize, grid.warps_per_block());
        let agents =
            Agents { warps: blocks * per_block, has_tensor_memory: grid.program.uses_tensor_memory() };
        let shared_bytes = (grid.program.header.static_shared_bytes + grid.launch.shared_bytes) as usize;
        let block = |_| Block {
            shared: Bytes::new(shared_bytes),
            shadow: Shadow::new(if grid.options.checks { shared_bytes } else { 0 }, agents),
            tensor_memory: TensorMemory::new(agents),
            barriers: Default::default(),
            live_warps: 0,
            spare_registers: 0,
            exit_clock: Clock::default(),
            visits: Vec::new(),
            epoch: 0,
            triggered_early: false,
        };
        let counted = if grid.options.bank_conflicts { grid.program.instructions.len() } else { 0 };
        let mut cluster = Self {
            grid,
            index: 0,
            agents,
            blocks: (0..blocks).map(block).collect(),
            warps: (0..agents.warps).map(|w| Warp::new(w / per_block, w % per_block, grid.program)).collect(),
            mbarriers: Vec::new(),
            barrier: ClusterBarrier::default(),
            in_flight: VecDeque::new(),
            tally: Tally { passes: vec![Passes::default(); counted], ..Tally::default() },
            log: Log::default(),
            recent: Cell::new(None),
            landed_copies: Vec::new(),
            operands: (Left::ZERO, Right::ZERO),
            wide_operands: Operands::default(),
            random: None,
        };
        cluster.fill_presets(|preset| !preset.differs_between_clusters());
        cluster
    }

    /// Runs cluster number `index` of the grid to its end, or until a lower one has a fault.
    pub fn run(&mut self, index: u64) -> Result<(), Box<Report>> {
        self.reset(index);
        self.schedule().map_err(|finding| self.report(*finding))
    }

    fn reset(&mut self, index: u64) {
        let grid = self.grid;
        self.index = index;
        self.random = match grid.options.completion {
            Completion::Latest => None,
            Completion::Random(seed) => Some(seed ^ index.wrapping_mul(0xd1b5_4a32_d192_ed03)),
        };
        self.mbarriers.clear();
        self.in_flight.clear();
        self.log.received = [0; 2];
        self.barrier = ClusterBarrier::default();
        for block in &mut self.blocks {
            block.shared.reset();
            block.shadow.clear();
            block.tensor_memory.reset();
            block.exit_clock.clear();
            block.visits.clear();
            (block.epoch, block.triggered_early) = (0, false);
            block.barriers = Default::default();
            (block.live_warps, block.spare_registers) = (grid.warps_per_block(), 0);
        }
        for w in 0..self.warps.len() {
            let warp = &mut self.warps[w];
            let live = mask_of(|lane| warp.index * 32 + lane < grid.threads_per_block());
            warp.reset(grid.program, live, grid.registers_per_thread());
            warp.clock.tick(self.agents.warp(w));
        }
        self.fill_presets(Preset::differs_between_clusters);
    }

    fn fill_presets(&mut self, chosen: impl Fn(Preset) -> bool) {
        for &(slot, preset) in self.grid.program.presets.iter().filter(|&&(_, preset)| chosen(preset)) {
            for warp in 0..self.warps.len() {
                let values = self.preset(warp, preset);
                self.warps[warp].registers.preset(slot, &values);
            }
        }
    }

    /// The number in the grid of the block with this rank.
    pub fn block_number(&self, rank: usize) -> u64 {
        self.index * self.blocks.len() as u64 + rank as u64
    }

    /// The place in the grid of the block with this rank.
    pub fn block_index(&self, rank: usize) -> [u32; 3] {
        unflatten(self.block_number(rank), self.grid.launch.grid)
    }

    fn thread_index(&self, warp: usize, lane: usize) -> [u32; 3] {
        unflatten((self.warps[warp].index * 32 + lane) as u64, self.grid.launch.block)
    }

    /// The warps of the block with this rank.
    pub fn warps_of(&self, rank: usize) -> Range<usize> {
        rank * self.grid.warps_per_block()..(rank + 1) * self.grid.warps_per_block()
    }

    /// Names a warp for a report.
    pub fn describe(&self, warp: usize) -> String {
        let Warp { block, index, .. } = self.warps[warp];
        format!("warp {index} of block {:?}", self.block_index(block))
    }

    fn preset(&self, warp: usize, preset: Preset) -> Lanes {
        let (launch, rank) = (self.grid.launch, self.warps[warp].block);
        let in_clusters = |sides: [u32; 3], axis| sides[axis] / if axis == 0 { launch.cluster } else { 1 };
        let sm_count = self.grid.options.sm_count.max(1);
        [match preset {
            Preset::Thread(axis) => return std::array::from_fn(|lane| self.thread_index(warp, lane)[axis]),
            Preset::Lane => return std::array::from_fn(|lane| lane as u32),
            Preset::LanesBelow => return std::array::from_fn(|lane| (1 << lane) - 1),
            Preset::Constant(value) => value,
            Preset::SharedAddress(offset) => ((rank as u32) << RANK_SHIFT) + SHARED_START + offset,
            Preset::BlockSize(axis) => launch.block[axis],
            Preset::Block(axis) => self.block_index(rank)[axis],
            Preset::GridSize(axis) => launch.grid[axis],
            Preset::Cluster(axis) => in_clusters(self.block_index(rank), axis),
            Preset::Clusters(axis) => in_clusters(launch.grid, axis),
            Preset::Warp => self.warps[warp].index as u32,
            Preset::Rank => rank as u32,
            Preset::ClusterSize => launch.cluster,
            Preset::Sm => (self.block_number(rank) % u64::from(sm_count)) as u32,
            Preset::SmCount => sm_count,
            Preset::DynamicSharedBytes => launch.shared_bytes,
        }; 32]
    }

    /// A number below `bound` from the seeded sequence (SplitMix64), if the schedule is random.
    pub fn draw(&mut self, bound: usize) -> Option<usize> {
        let state = self.random.as_mut()?;
        *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Some(((mixed ^ mixed >> 31) % bound as u64) as usize)
    }

    fn schedule(&mut self) -> Checked {
        let mut rounds = 0u32;
        while self.blocks.iter().any(|block| block.live_warps > 0) {
            let mut stalled = true;
            for warp in 0..self.warps.len() {
                if self.warps[warp].is_ready() {
                    stalled = false;
                    // A random slice is as likely to be skipped, short or long.
                    let slice = self.draw(3).map_or(SLICE, |kind| [0, 16, SLICE][kind]);
                    let slice = self.draw(slice as usize + 1).map_or(slice, |length| length as u32);
                    self.run_warp(warp, slice)?;
                }
            }
            rounds = rounds.wrapping_add(1);
            let overdue = rounds.is_multiple_of(PATIENCE);
            if stalled && self.in_flight.is_empty() {
                return Err(self.deadlock());
            }
            if !self.in_flight.is_empty() && (stalled || overdue || self.draw(2) == Some(0)) {
                self.complete_one()?;
            }
            if overdue && !self.grid.keep_going(self.index, &mut self.tally) {
                break;
            }
        }
        Ok(())
    }

    /// Completes a random piece of work, or else the oldest that some warp is waiting for.
    fn complete_one(&mut self) -> Checked {
        let chosen = self.draw(self.in_flight.len()).or_else(|| {
            let tests = || self.warps.iter().flat_map(|warp| &warp.failed_tests);
            self.in_flight.iter().position(|(barrier, _)| tests().any(|(_, tested)| tested == barrier))
        });
        match self.in_flight.remove(chosen.unwrap_or(0)) {
            Some((barrier, InFlight::Load(load))) => self.complete_load(barrier, &load),
            Some((barrier, InFlight::Commit(commit))) => self.complete_commit(barrier, &commit),
            Some((barrier, InFlight::Arrival { at, copies })) => {
                self.arrive_after_copies(barrier, at, copies)
            }
            None => Ok(()),
        }
    }

    fn report(&self, finding: Finding) -> Box<Report> {
        let (Finding { fault, at, message, related }, program) = (finding, self.grid.program);
        Box::new(Report {
            fault,
            kernel: program.header.name.clone(),
            block: self.block_index(self.warps[at.warp].block),
            thread: self.thread_index(at.warp, at.first()),
            location: program.location(at.pc),
            message,
            related: related.into_iter().map(|(role, pc)| (role, program.location(pc))).collect(),
            between_blocks: false,
        })
    }
}

/// The x, y and z of the block or thread with this number.
pub fn unflatten(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
