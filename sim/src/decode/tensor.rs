//! The tensor cores' instructions.

use super::memory::grouping;
use super::reader::{Decoded, Reader, Type, UNKNOWN};
use crate::numeric::Half;
use crate::program::{Matrices, Members, Mma, Op, Pair, Queue, SharedMatrix, Slot, Wgmma, WgmmaA};

fn whole_warp(reader: &mut Reader<'_>) {
    reader.ignore(&["sync", "aligned"]);
    reader.members = Members::Whole;
}

/// The slots of a vector that must have `len` registers.
fn registers(vector: Vec<Pair>, len: usize) -> Decoded<Vec<Slot>> {
    if vector.len() != len {
        return Err(format!("a vector has {} registers where {len} belong", vector.len()));
    }
    Ok(vector.into_iter().map(|[slot, _]| slot).collect())
}

fn fragment<const N: usize>(vector: Vec<Pair>) -> Decoded<[Slot; N]> {
    registers(vector, N).map(|slots| std::array::from_fn(|i| slots[i]))
}

/// `ldmatrix` and `stmatrix`.
pub fn matrices(reader: &mut Reader<'_>) -> Decoded<Op> {
    whole_warp(reader);
    reader.ignore(&["m8n8", "b16"]);
    let count = reader.choice(&[("x1", 1), ("x2", 2), ("x4", 4)]).ok_or(UNKNOWN)?;
    let (space, transposed) = (reader.space(), reader.has("trans"));
    Ok(if reader.name == "ldmatrix" {
        let registers = registers(reader.results()?, count)?;
        Op::LoadMatrices(Matrices { address: reader.address(space)?, transposed, registers })
    } else {
        let address = reader.address(space)?;
        Op::StoreMatrices(Matrices { address, transposed, registers: registers(reader.sources()?, count)? })
    })
}

/// The operands' format, from the types of D, A and B.
fn format(reader: &mut Reader<'_>) -> Decoded<Half> {
    match (reader.ty()?, reader.ty()?, reader.ty()?) {
        (Type::F32, Type::Half(a), Type::Half(b)) if a == b => Ok(a),
        _ => Err("it multiplies only f16 or bf16, into f32".into()),
    }
}

pub fn mma(reader: &mut Reader<'_>) -> Decoded<Op> {
    whole_warp(reader);
    let format = format(reader)?;
    if !["m16n8k16", "row", "col", "f32"].iter().all(|modifier| reader.has(modifier)) {
        return Err("the only form it knows is `.m16n8k16.row.col` with f32 accumulators".into());
    }
    let (d, a) = (fragment(reader.results()?)?, fragment(reader.sources()?)?);
    Ok(Op::Mma(Mma { format, d, a, b: fragment(reader.sources()?)?, c: fragment(reader.sources()?)? }))
}

pub fn wgmma(reader: &mut Reader<'_>) -> Decoded<Op> {
    whole_warp(reader);
    if let Some(op) = grouping(reader, Queue::Wgmma)? {
        return Ok(op);
    }
    if reader.one_of(&["fence", "mma_async"]).ok_or(UNKNOWN)? == "fence" {
        return Ok(Op::WgmmaFence);
    }
    let columns =
        reader.modifier(|shape| shape.strip_prefix("m64n")?.strip_suffix("k16")?.parse::<usize>().ok());
    let columns = columns.filter(|n| n % 8 == 0 && (8..=256).contains(n)).ok_or("unknown shape")?;
    let (format, accumulators) = (format(reader)?, registers(reader.results()?, columns / 2)?);
    let (a, b, accumulate) = (reader.sources()?, reader.source()?, reader.predicate()?);
    let negate = reader.immediate()? != reader.immediate()?;
    let a = match a[..] {
        [descriptor] => WgmmaA::Shared(SharedMatrix { descriptor, transposed: reader.immediate()? == 1 }),
        _ => WgmmaA::Registers(fragment(a)?),
    };
    let b = SharedMatrix { descriptor: b, transposed: reader.immediate()? == 1 };
    Ok(Op::Wgmma(Box::new(Wgmma { format, accumulators, a, b, accumulate, negate })))
}
