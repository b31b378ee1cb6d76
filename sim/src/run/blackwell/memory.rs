//! A block's tensor memory: its cells, its allocations, and the races on it.

use std::ops::Range;

use crate::Fault;
use crate::program::blackwell::{Tcgen05, TensorAddress};
use crate::program::{Address, Op, Pc, Slot};
use crate::run::clock::{Agents, Clock};
use crate::run::cluster::Cluster;
use crate::run::finding::{At, Checked, Finding};
use crate::run::shadow::{Access, Clash, Kind, Shadow};

pub const LANES: usize = 128;
const COLUMNS: usize = 512;
/// The shadow has a byte for this many lanes, so that a column is one of its cells.
const LANES_PER_BYTE: usize = 8;
const SHADOW_COLUMN: usize = LANES / LANES_PER_BYTE;

/// The flags of a cell that nothing wrote.
pub const UNWRITTEN: u32 = 0x0101_0101;

#[derive(Clone)]
pub struct Column {
    pub cells: [u32; LANES],
    /// A 1 in each byte that derives from nothing that was written.
    pub unwritten: [u32; LANES],
}

impl Column {
    const FRESH: Self = Self { cells: [u32::MAX; LANES], unwritten: [UNWRITTEN; LANES] };
}

pub struct TensorMemory {
    /// Empty until the first allocation.
    pub columns: Vec<Column>,
    shadow: Shadow,
    /// Each with the instruction that made it.
    allocations: Vec<(Range<usize>, Pc)>,
    /// The most columns that the next allocation may have: no more than the last, and none without the permit.
    permitted: usize,
}

impl TensorMemory {
    pub fn new(agents: Agents) -> Self {
        let shadow = Shadow::new(if agents.has_tensor_memory { COLUMNS * SHADOW_COLUMN } else { 0 }, agents);
        Self { columns: Vec::new(), shadow, allocations: Vec::new(), permitted: COLUMNS }
    }

    pub fn reset(&mut self) {
        self.shadow.clear();
        self.allocations.clear();
        self.permitted = COLUMNS;
    }

    pub fn relinquish(&mut self) {
        self.permitted = 0;
    }

    /// Requires that a block which exits has freed everything.
    pub fn expect_freed(&self, at: At) -> Checked {
        let Some((columns, pc)) = self.allocations.first() else { return Ok(()) };
        let message = format!("the block exits without freeing columns {columns:?}");
        Err(at.fault(Fault::TensorMemory, message).with("which were allocated by", *pc))
    }
}

impl Cluster<'_> {
    /// The lane and the column of an address, which is the same for all the threads of `at`.
    pub(super) fn tensor_place(&self, at: At, address: TensorAddress) -> Checked<(usize, usize)> {
        let base = self.warps[at.warp].registers.uniform(at, address.base, "the address in tensor memory")?;
        let address = base.wrapping_add(address.offset) as usize;
        Ok((address >> 16, address & 0xffff))
    }

    pub(super) fn allocate_columns(&mut self, at: At, to: Address, columns: Slot) -> Checked {
        let count = self.warps[at.warp].registers.uniform(at, columns, "the number of columns")? as usize;
        let memory = &mut self.blocks[self.warps[at.warp].block].tensor_memory;
        let misuse = |message: String| Err(at.fault(Fault::TensorMemory, message));
        if !count.is_power_of_two() || !(32..=COLUMNS).contains(&count) {
            return misuse(format!("{count} columns are not a power of two from 32 to {COLUMNS}"));
        }
        if count > memory.permitted {
            return misuse(match memory.permitted {
                0 => "it allocates after `tcgen05.relinquish_alloc_permit`".into(),
                last => format!("it allocates {count} columns after an allocation of only {last}"),
            });
        }
        // The last place is taken, because on a GPU another block may hold the first.
        let is_free = |start: &usize| {
            memory.allocations.iter().all(|(taken, _)| taken.end <= *start || start + count <= taken.start)
        };
        let Some(start) = (0..COLUMNS).step_by(count).rev().find(is_free) else {
            return misuse(format!("the block's own allocations leave no room for {count} columns"));
        };
        memory.columns.resize(COLUMNS, Column::FRESH);
        memory.columns[start..start + count].fill(Column::FRESH);
        memory.allocations.push((start..start + count, at.pc));
        memory.permitted = count;

        let address = self.addresses(at, to)?[at.first()];
        self.locate_shared(at, to.space, address, 4, 4)?;
        self.write(at, to.space, address, &(start as u32).to_le_bytes(), &[0; 4])
    }

    pub(super) fn free_columns(&mut self, at: At, address: Slot, columns: Slot) -> Checked {
        let (registers, block) = (&self.warps[at.warp].registers, self.warps[at.warp].block);
        let start = registers.uniform(at, address, "the address in tensor memory")? as usize;
        let freed = start..start + registers.uniform(at, columns, "the number of columns")? as usize;
        let allocations = &self.blocks[block].tensor_memory.allocations;
        let Some(index) = allocations.iter().position(|(columns, _)| *columns == freed) else {
            return Err(at.fault(Fault::TensorMemory, format!("columns {freed:?} are not an allocation")));
        };
        self.touch_columns(at, block, (0..LANES, freed), self.access(at, Kind::Write), None)?;
        self.blocks[block].tensor_memory.allocations.swap_remove(index);
        Ok(())
    }

    /// Checks that an access to these lanes and columns is allocated, and has no race. It starts after all that `clock`,
    /// or else the warp, knows. The lanes start and end at multiples of 8.
    pub(super) fn touch_columns(
        &mut self,
        at: At,
        block: usize,
        (lanes, columns): (Range<usize>, Range<usize>),
        access: Access,
        clock: Option<&Clock>,
    ) -> Checked {
        let memory = &mut self.blocks[block].tensor_memory;
        let is_allocated = |column: &usize| memory.allocations.iter().any(|(it, _)| it.contains(column));
        if let Some(column) = columns.clone().find(|column| !is_allocated(column)) {
            return Err(at.fault(Fault::TensorMemory, format!("column {column} is not allocated")));
        }
        if !self.grid.options.checks {
            return Ok(());
        }
        let (first, len) = (lanes.start / LANES_PER_BYTE, lanes.len() / LANES_PER_BYTE);
        let pieces = columns.map(|column| (column * SHADOW_COLUMN + first, len));
        let clock = clock.unwrap_or(&self.warps[at.warp].clock);
        memory
            .shadow
            .record_pieces(pieces, access, clock)
            .map_err(|clash| self.column_race(at, access, &clash))
    }

    #[cold]
    fn column_race(&self, at: At, access: Access, &Clash { earlier, offset, .. }: &Clash) -> Box<Finding> {
        let (column, ours, theirs) = (offset / SHADOW_COLUMN, access.kind.verb(), earlier.kind.verb());
        let instruction = match &self.grid.program.instructions[earlier.pc as usize].op {
            Op::Tcgen05(instruction) => Some(&**instruction),
            _ => None,
        };
        let finding = match instruction {
            Some(Tcgen05::Mma(_)) if access.kind == Kind::Read => at.fault(
                Fault::AccumulatorInFlight,
                format!(
                    "it reads column {column} of tensor memory, and has seen no `tcgen05.commit` of its MMA"
                ),
            ),
            _ => at.fault(
                Fault::Race,
                format!(
                    "nothing orders this {ours} of column {column} of tensor memory after an earlier {theirs}"
                ),
            ),
        };
        finding
            .with(format!("the {theirs} was issued by {} in", self.describe(earlier.warp.into())), earlier.pc)
    }
}
