//! Gives registers their slots. PTX has thousands of registers with short lives; sharing slots among them
//! keeps a warp's file in the CPU's cache, and makes it cheap to reset.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::program::{Pair, SINK, Slot, ZERO};
use crate::syntax::{Operand, Source, Statement};

/// Calls `visit` with each register of a statement and whether it is overwritten, reads first.
fn mentions(statement: &Statement<'_>, mut visit: impl FnMut(usize, bool)) {
    let family = statement.opcode.split('.').next().unwrap_or_default();
    let reads_first_operand = matches!(family, "bar" | "barrier" | "brx" | "nanosleep" | "wgmma")
        || statement.opcode.starts_with("tcgen05.dealloc");
    let (results, sources) = match statement.operands.as_slice() {
        [Operand::Register(_) | Operand::List(_), ..]
            if !reads_first_operand && statement.guard.is_none() =>
        {
            statement.operands.split_at(1)
        }
        all => all.split_at(0),
    };
    for source in sources.iter().chain(&statement.guard) {
        source.registers(&mut |register| visit(register, false));
    }
    for result in results {
        result.registers(&mut |register| visit(register, true));
    }
}

/// For each register in use, the first and last statement of a range that covers its life.
fn lives(source: &Source<'_>) -> Vec<Option<(usize, usize)>> {
    let statements = &source.statements;
    let mut starts = vec![0, statements.len()];
    for (index, statement) in statements.iter().enumerate().filter(|(_, s)| !s.targets.is_empty()) {
        starts.extend(statement.targets.iter().chain([&(index + 1)]));
    }
    starts.sort_unstable();
    starts.dedup();
    let blocks: Vec<_> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();

    let mut predecessors = vec![Vec::new(); starts.len()];
    let mut lives = vec![None; source.register_bits.len()];
    // For each register, the blocks that mention it, and whether they overwrite it before any read.
    let mut seen: Vec<Vec<(usize, bool)>> = vec![Vec::new(); lives.len()];
    for (block, range) in blocks.iter().enumerate() {
        let last = &statements[range.end - 1];
        let falls_through = last.targets.is_empty() || last.guard.is_some();
        for target in last.targets.iter().chain(falls_through.then_some(&range.end)) {
            predecessors[starts.partition_point(|start| start < target)].push(block);
        }
        for index in range.clone() {
            mentions(&statements[index], |register, overwritten| {
                lives[register].get_or_insert((index, index)).1 = index;
                if seen[register].last().is_none_or(|&(latest, _)| latest != block) {
                    seen[register].push((block, overwritten));
                }
            });
        }
    }

    // Walk back from each read until every path meets a write, or the start of the kernel.
    let mut visited = vec![usize::MAX; blocks.len()];
    for (register, (life, seen)) in lives.iter_mut().zip(&seen).enumerate() {
        let Some((first, last)) = life else { continue };
        seen.iter().for_each(|&(block, _)| visited[block] = register);
        let mut live_in: Vec<_> =
            seen.iter().filter(|(_, written)| !written).map(|&(block, _)| block).collect();
        while let Some(block) = live_in.pop() {
            *first = blocks[block].start.min(*first);
            for &before in &predecessors[block] {
                *last = (blocks[before].end - 1).max(*last);
                if std::mem::replace(&mut visited[before], register) != register {
                    live_in.push(before);
                }
            }
        }
    }
    lives
}

/// Each register's slots, with `ZERO` as the high one of a narrow register, and the number of slots in use.
/// A register that may be read before it is written lives from the start, so its slot is still unwritten then.
pub fn assign(source: &Source<'_>) -> (Vec<Pair>, Slot) {
    let lives = lives(source);
    let mut order: Vec<_> = lives.iter().enumerate().filter_map(|(r, life)| Some(((*life)?, r))).collect();
    order.sort_unstable();

    let mut slots = vec![[ZERO; 2]; lives.len()];
    let (mut count, mut free, mut taken) = (SINK + 1, Vec::new(), BinaryHeap::new());
    for ((first, last), register) in order {
        while let Some(&Reverse((_, slot))) = taken.peek().filter(|&&Reverse((until, _))| until < first) {
            free.push(slot);
            taken.pop();
        }
        for slot in &mut slots[register][..1 + usize::from(source.register_bits[register] == 64)] {
            *slot = free.pop().unwrap_or_else(|| {
                count += 1;
                count - 1
            });
            taken.push(Reverse((last, *slot)));
        }
    }
    (slots, count)
}
