//! The tensor cores' instructions.

use super::memory::grouping;
use super::reader::{Decoded, Reader, Type, UNKNOWN};
use crate::numeric::{Half, Multiplicand};
use crate::program::{Matrices, Members, Mma, Op, Pair, Queue, SharedMatrix, Slot, Wgmma, WgmmaA};

pub fn whole_warp(reader: &mut Reader<'_>) {
    reader.ignore(&["sync", "aligned"]);
    reader.members = Members::Whole;
}

/// The slots of a vector that must have `len` registers.
pub fn registers(vector: Vec<Pair>, len: usize) -> Decoded<Vec<Slot>> {
    if vector.len() != len {
        return Err(format!("a vector has {} registers where {len} belong", vector.len()));
    }
    Ok(vector.into_iter().map(|[slot, _]| slot).collect())
}

pub fn fragment<const N: usize>(vector: Vec<Pair>) -> Decoded<[Slot; N]> {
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
    let format = Multiplicand::Half(format(reader)?);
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
    let (columns, k) = reader
        .modifier(|shape| {
            let (columns, k) = shape.strip_prefix("m64n")?.split_once('k')?;
            Some((columns.parse::<usize>().ok()?, k.parse::<usize>().ok()?))
        })
        .filter(|(columns, _)| columns % 8 == 0 && (8..=256).contains(columns))
        .ok_or("unknown shape")?;
    let formats: &[Multiplicand] = match k {
        16 if format(reader)? == Half::F16 => &[Multiplicand::Half(Half::F16)],
        16 => &[Multiplicand::Half(Half::Bf16)],
        32 if ["f32", "e4m3", "e4m3"].iter().all(|modifier| reader.has(modifier)) => {
            &[Multiplicand::E4m3 { shift: 0 }, Multiplicand::E4m3 { shift: 8 }]
        }
        _ => return Err("it multiplies only f16 or bf16 with `k16`, or e4m3 with `k32`, into f32".into()),
    };
    let accumulators = registers(reader.results()?, columns / 2)?;
    let (a, b, accumulate) = (reader.sources()?, reader.source()?, reader.predicate()?);
    let negate = reader.immediate()? != reader.immediate()?;
    // Only 16-bit operands can be transposed.
    let mut shared = |descriptor| -> Decoded<_> {
        Ok(SharedMatrix { descriptor, transposed: k == 16 && reader.immediate()? == 1 })
    };
    let a = match a[..] {
        [descriptor] => WgmmaA::Shared(shared(descriptor)?),
        _ => WgmmaA::Registers(fragment(a)?),
    };
    Ok(Op::Wgmma(Box::new(Wgmma { formats, accumulators, a, b: shared(b)?, accumulate, negate })))
}
