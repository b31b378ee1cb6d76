//! Loads, stores, atomics, asynchronous copies and mbarriers.

use super::reader::{Decoded, Int, Reader, Type, UNKNOWN};
use crate::numeric::Single;
use crate::program::{
    AsyncCopy, Atomic, BulkCopy, Combine, Extent, Mbarrier, Op, Predicate, Queue, SINK, Space, Transfer, ZERO,
};

/// Takes the cache modifiers, and the policy operand that one of them adds.
fn ignore_caching(reader: &mut Reader<'_>) -> Decoded<()> {
    if reader.has("L2::cache_hint") {
        reader.last_operand()?;
    }
    reader.ignore(&["nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
    while reader
        .modifier(|name| (name.starts_with("L1::") || name.starts_with("L2::")).then_some(()))
        .is_some()
    {}
    Ok(())
}

/// `createpolicy`, whose result only ever goes to a cache hint.
pub fn policy(reader: &mut Reader<'_>) -> Decoded<Op> {
    let to = reader.result()?;
    reader.hint();
    Ok(Op::Move { to, from: [ZERO; 2] })
}

/// `ld` and `st`.
pub fn transfer(reader: &mut Reader<'_>) -> Decoded<Op> {
    let ordering = reader.ordering();
    ignore_caching(reader)?;
    let counted = reader.has("async") && reader.has("mbarrier::complete_tx::bytes");
    let count = reader.choice(&[("v2", 2), ("v4", 4)]).unwrap_or(1);
    let (space, ty) = (reader.space(), reader.ty()?);
    let (size, signed) = (ty.bits() as usize / 8, matches!(ty, Type::Int(Int { signed: true, .. })));
    let store = reader.name == "st";
    let transfer = if store {
        Transfer { address: reader.address(space)?, values: reader.sources()?, size, signed, ordering }
    } else {
        Transfer { values: reader.results()?, address: reader.address(space)?, size, signed, ordering }
    };
    if transfer.values.len() != count || !(1..=16).contains(&(size * count)) {
        return Err("the vector has the wrong length".into());
    }
    if store && counted {
        return Ok(Op::AsyncStore(Box::new((transfer, reader.address(space)?))));
    }
    Ok(if store { Op::Store(transfer) } else { Op::Load(transfer) })
}

/// The operation of an atomic or a reduction, and the bytes of its type.
pub fn combiner(reader: &mut Reader<'_>) -> Decoded<(Combine, usize)> {
    let name = reader.one_of(&["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"]);
    let ty = reader.ty()?;
    let combine: Combine = match (name.ok_or(UNKNOWN)?, ty) {
        ("add", Type::F32) => {
            let mode = Single { flush: true, saturate: false };
            Box::new(move |old, a, _| mode.write(mode.read(old as u32) + mode.read(a as u32)).into())
        }
        (name, Type::Int(int)) if int.bits >= 16 => {
            let function: fn(i128, i128, i128) -> i128 = match name {
                "add" => |old, a, _| old + a,
                "min" => |old, a, _| old.min(a),
                "max" => |old, a, _| old.max(a),
                "and" => |old, a, _| old & a,
                "or" => |old, a, _| old | a,
                "xor" => |old, a, _| old ^ a,
                "exch" => |_, a, _| a,
                "cas" => |old, a, b| if old == a { b } else { old },
                "inc" => |old, a, _| if old >= a { 0 } else { old + 1 },
                _ => |old, a, _| if old == 0 || old > a { a } else { old - 1 },
            };
            Box::new(move |old, a, b| function(int.exact(old), int.exact(a), int.exact(b)) as u64)
        }
        _ => return Err("it cannot combine this type".into()),
    };
    Ok((combine, ty.bits() as usize / 8))
}

/// `atom` and `red`.
pub fn atomic(reader: &mut Reader<'_>) -> Decoded<Op> {
    let ordering = reader.ordering();
    ignore_caching(reader)?;
    let (space, (combine, size)) = (reader.space(), combiner(reader)?);
    let result = if reader.name == "atom" { reader.result()? } else { [SINK; 2] };
    let (address, first) = (reader.address(space)?, reader.source()?);
    let second = if reader.peek().is_some() { reader.source()? } else { [ZERO; 2] };
    Ok(Op::Atomic(Box::new(Atomic { address, size, ordering, combine, operands: [first, second], result })))
}

pub fn mbarrier(reader: &mut Reader<'_>) -> Decoded<Op> {
    reader.ignore_ordering();
    reader.ignore(&["b64"]);
    let space = reader.space();
    let name =
        reader.one_of(&["init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"]).ok_or(UNKNOWN)?;
    let result =
        if matches!(name, "arrive" | "try_wait" | "test_wait") { reader.result()? } else { [SINK; 2] };
    let (address, one) = (reader.address(space)?, reader.constant(1)[0]);
    let action = match name {
        "init" => Mbarrier::Init { count: reader.word()? },
        "inval" => Mbarrier::Invalidate,
        "expect_tx" => Mbarrier::Arrive { count: ZERO, bytes: reader.word()?, state: result },
        "arrive" if reader.has("expect_tx") => {
            Mbarrier::Arrive { count: one, bytes: reader.word()?, state: result }
        }
        "arrive" => {
            Mbarrier::Arrive { count: reader.optional_word()?.unwrap_or(one), bytes: ZERO, state: result }
        }
        _ => {
            reader.ignore(&["parity"]);
            let (parity, _time_limit) = (reader.word()?, reader.optional_word()?);
            Mbarrier::Test { parity, result: result[0] }
        }
    };
    Ok(Op::Mbarrier(address, action))
}

/// The `commit_group` or `wait_group` of a queue, if the instruction is one.
pub fn grouping(reader: &mut Reader<'_>, queue: Queue) -> Decoded<Option<Op>> {
    Ok(match reader.one_of(&["commit_group", "wait_group"]) {
        Some("commit_group") => Some(Op::Commit(queue)),
        Some(_) => Some(Op::WaitGroup(queue, reader.immediate()?)),
        None => None,
    })
}

/// `cp.async` and `cp.async.bulk`.
pub fn copy(reader: &mut Reader<'_>) -> Decoded<Op> {
    if !reader.has("async") || reader.has("reduce") {
        return Err(UNKNOWN.into());
    }
    if reader.has("bulk") {
        return bulk_copy(reader);
    }
    if let Some(op) = grouping(reader, Queue::Copy)? {
        return Ok(op);
    }
    if reader.has("wait_all") {
        return Ok(Op::WaitAllCopies);
    }
    if reader.has("mbarrier") && reader.has("arrive") {
        reader.ignore(&["b64"]);
        let (space, counted) = (reader.space(), reader.has("noinc"));
        return Ok(Op::Mbarrier(reader.address(space)?, Mbarrier::ArriveAfterCopies { counted }));
    }
    ignore_caching(reader)?;
    let (to, from) = (reader.space(), reader.space());
    let (to, from, size) = (reader.address(to)?, reader.address(from)?, reader.immediate()?);
    if !matches!((to.space, from.space, size), (Space::Shared, Space::Global, 4 | 8 | 16)) {
        return Err("it copies 4, 8 or 16 bytes from global to shared memory".into());
    }
    let never = Predicate { slot: ZERO, negated: false };
    let ignore_source = if reader.next_is_predicate() { reader.predicate()? } else { never };
    let source_bytes = reader.optional_word()?.unwrap_or(reader.constant(size.into())[0]);
    Ok(Op::AsyncCopy(Box::new(AsyncCopy { to, from, size: size as usize, source_bytes, ignore_source })))
}

fn bulk_copy(reader: &mut Reader<'_>) -> Decoded<Op> {
    if let Some(op) = grouping(reader, Queue::Bulk)? {
        reader.ignore(&["read"]);
        return Ok(op);
    }
    if reader.has("prefetch") {
        if reader.has("tensor") {
            return Ok(reader.hint());
        }
        ignore_caching(reader)?;
        reader.ignore(&["L2", "global"]);
        return Ok(Op::BulkPrefetch(reader.address(Space::Global)?, reader.word()?));
    }
    ignore_caching(reader)?;
    reader.ignore(&["tile"]);
    let rank = reader.choice(&[("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)]);
    let tensor = reader.has("tensor");
    let global_space = if tensor { Space::Generic } else { Space::Global };
    let (to, from) = (reader.space(), reader.space());
    let (shared, (global, coordinates)) = match (to, from) {
        (Space::Shared | Space::ClusterShared, Space::Global)
            if reader.has("mbarrier::complete_tx::bytes") =>
        {
            (reader.address(to)?, reader.address_and_coordinates(global_space)?)
        }
        (Space::Global, Space::Shared) if reader.has("bulk_group") => {
            let global = reader.address_and_coordinates(global_space)?;
            (reader.address(from)?, global)
        }
        _ => return Err("it copies only between global and shared memory".into()),
    };
    if tensor && rank != Some(coordinates.len()) {
        return Err("it needs a coordinate for each dimension".into());
    }
    let extent =
        if tensor { Extent::Tensor { coordinates } } else { Extent::Linear { bytes: reader.word()? } };
    let barrier = (from == Space::Global).then(|| reader.address(to)).transpose()?;
    let multicast = reader.has("multicast::cluster").then(|| reader.word()).transpose()?;
    let paired = reader.choice(&[("cta_group::1", false), ("cta_group::2", true)]) == Some(true);
    Ok(Op::BulkCopy(Box::new(BulkCopy { shared, global, extent, barrier, multicast, paired })))
}
