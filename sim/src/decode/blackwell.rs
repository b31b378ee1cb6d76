//! `tcgen05`, and the block-scaled `mma.sync`. Only forms that another compiler's PTX has confirmed are known.

use super::reader::{Decoded, Reader, UNKNOWN};
use super::tensor::{fragment, registers, whole_warp};
use crate::program::blackwell::{
    MmaKind, ScaleFormat, ScaledMma, Shape, Tcgen05, TensorAddress, TensorMma, TensorTransfer,
};
use crate::program::{Op, Space, ZERO};

pub fn tcgen05(reader: &mut Reader<'_>) -> Decoded<Op> {
    // They keep ptxas from moving instructions, and the simulator moves none.
    if reader.one_of(&["fence::before_thread_sync", "fence::after_thread_sync"]).is_some() {
        return Ok(Op::Nothing);
    }
    let paired = reader.choice(&[("cta_group::1", false), ("cta_group::2", true)]) == Some(true);
    reader.ignore(&["b32", "b64"]);
    let instruction = match reader.one_of(&["cp", "mma", "commit"]) {
        Some("cp") if reader.has("32x128b") && reader.has("warpx4") => {
            Tcgen05::Copy { to: tensor_address(reader)?, descriptor: reader.source()?, paired }
        }
        Some("cp") => return Err("the only shape it knows is `.32x128b.warpx4`".into()),
        Some("mma") => Tcgen05::Mma(mma(reader, paired)?),
        Some(_) if reader.has("mbarrier::arrive::one") => {
            let space = reader.space();
            let barrier = reader.address(space)?;
            let multicast = reader.has("multicast::cluster").then(|| reader.word()).transpose()?;
            Tcgen05::Commit { barrier, multicast }
        }
        Some(_) => return Err(UNKNOWN.into()),
        None => collective(reader)?,
    };
    Ok(Op::Tcgen05(Box::new(instruction)))
}

/// The instructions that a whole warp executes.
fn collective(reader: &mut Reader<'_>) -> Decoded<Tcgen05> {
    whole_warp(reader);
    let names = ["alloc", "dealloc", "relinquish_alloc_permit", "wait::ld", "wait::st", "ld", "st"];
    Ok(match reader.one_of(&names).ok_or(UNKNOWN)? {
        "alloc" => {
            let space = reader.space();
            Tcgen05::Allocate { to: reader.address(space)?, columns: reader.word()? }
        }
        "dealloc" => Tcgen05::Free { address: reader.word()?, columns: reader.word()? },
        "relinquish_alloc_permit" => Tcgen05::Relinquish,
        "wait::ld" => Tcgen05::WaitForLoads,
        "wait::st" => Tcgen05::WaitForStores,
        "ld" => {
            let (vector, address) = (reader.results()?, tensor_address(reader)?);
            let (shape, count) = shape(reader)?;
            Tcgen05::Load(TensorTransfer { address, shape, registers: registers(vector, count)? })
        }
        _ => {
            let (address, (shape, count)) = (tensor_address(reader)?, shape(reader)?);
            Tcgen05::Store(TensorTransfer { address, shape, registers: registers(reader.sources()?, count)? })
        }
    })
}

/// The shape of a load or a store, and its number of registers.
fn shape(reader: &mut Reader<'_>) -> Decoded<(Shape, usize)> {
    let repeats = reader.modifier(|name| name.strip_prefix('x')?.parse::<usize>().ok());
    let repeats = repeats.filter(|&count| count.is_power_of_two() && count <= 128).ok_or(UNKNOWN)?;
    match reader.one_of(&["32x32b", "16x32bx2", "16x256b"]) {
        Some("32x32b") => Ok((Shape::Lanes, repeats)),
        Some("16x32bx2") => Ok((Shape::Halves(reader.immediate()? & 0xffff), repeats)),
        Some(_) => Ok((Shape::Fragments, 4 * repeats)),
        None => Err("the shapes it knows are `.32x32b`, `.16x32bx2` and `.16x256b`".into()),
    }
}

fn tensor_address(reader: &mut Reader<'_>) -> Decoded<TensorAddress> {
    let address = reader.address(Space::Generic)?;
    Ok(TensorAddress { base: address.base[0], offset: address.offset as u32 })
}

/// How many scales a row has for 64 elements of K, if the instruction is block-scaled e2m1.
fn scales_per_row(reader: &mut Reader<'_>) -> Option<usize> {
    let kind = reader.one_of(&["kind::mxf4", "kind::mxf4nvf4"]).filter(|_| reader.has("block_scale"))?;
    let sizes = [("block32", 2), ("scale_vec::2X", 2), ("block16", 4), ("scale_vec::4X", 4)];
    if kind == "kind::mxf4" { reader.choice(&sizes[..2]).or(Some(2)) } else { reader.choice(&sizes) }
}

fn mma(reader: &mut Reader<'_>, paired: bool) -> Decoded<TensorMma> {
    let (d, descriptors) = (tensor_address(reader)?, [reader.source()?, reader.source()?]);
    let instruction = reader.word()?;
    let kind = match reader.choice(&[("kind::f16", MmaKind::Half), ("kind::f8f6f4", MmaKind::Byte)]) {
        Some(kind) => kind,
        None => MmaKind::Scaled {
            per_row: scales_per_row(reader).ok_or("the kinds it knows are f16, f8f6f4, mxf4 and mxf4nvf4")?,
            scales: [tensor_address(reader)?, tensor_address(reader)?],
        },
    };
    Ok(TensorMma { kind, d, descriptors, instruction, accumulate: reader.predicate()?, paired })
}

/// `mma.sync`, whose `.m16n8k64` has been taken.
pub fn scaled_mma(reader: &mut Reader<'_>) -> Decoded<Op> {
    whole_warp(reader);
    let per_row = scales_per_row(reader);
    let format = reader.choice(&[("ue4m3", ScaleFormat::Ue4m3), ("ue8m0", ScaleFormat::Ue8m0)]);
    let is_known = ["row", "col", "f32", "e2m1", "e2m1", "f32"].iter().all(|modifier| reader.has(modifier));
    let (Some(per_row), Some(format), true) = (per_row, format, is_known) else {
        return Err("with `.m16n8k64` it multiplies only block-scaled e2m1, into f32".into());
    };
    let (d, a) = (fragment(reader.results()?)?, fragment(reader.sources()?)?);
    let (b, c) = (fragment(reader.sources()?)?, fragment(reader.sources()?)?);
    let mut scales = [ZERO; 2];
    for slot in &mut scales {
        *slot = reader.word()?;
        if reader.sources()? != [[ZERO; 2]; 2] {
            return Err("the only selectors of scales that it knows are `{0, 0}`".into());
        }
    }
    Ok(Op::ScaledMma(Box::new(ScaledMma { format, per_row, d, a, b, c, scales })))
}
