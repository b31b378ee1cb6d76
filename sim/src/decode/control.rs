//! Branches, calls, warp exchanges, barriers and fences.

use super::memory::combiner;
use super::reader::{Decoded, Reader, UNKNOWN, fixed_address};
use crate::program::{Barrier, Exchange, Members, Op, Pc, Poll, ShuffleMode};
use crate::syntax::Operand;

pub fn flow(reader: &mut Reader<'_>) -> Decoded<Op> {
    reader.ignore(&["uni", "idx"]);
    let targets: Vec<Pc> = reader.statement.targets.iter().map(|&target| target as Pc).collect();
    match reader.name {
        "bra" => {
            reader.operand()?;
            Ok(Op::Branch(*targets.first().ok_or("it needs a label")?))
        }
        "brx" => {
            reader.last_operand()?;
            Ok(Op::BranchIndexed { index: reader.word()?, targets })
        }
        "trap" => Ok(Op::Trap("the kernel trapped".into())),
        "call" => call(reader),
        _ => Ok(Op::Exit),
    }
}

/// Kernels are inlined whole, so what calls remain are to `vprintf` or to a panic.
fn call(reader: &mut Reader<'_>) -> Decoded<Op> {
    reader.hint();
    match &reader.statement.operands[..] {
        [Operand::List(result), Operand::Name("vprintf"), Operand::List(arguments)] => {
            let places: Option<Vec<u64>> = arguments.iter().chain(result).map(fixed_address).collect();
            let places = places.and_then(|places| places.try_into().ok());
            Ok(Op::Print(places.ok_or("`vprintf` takes two `.param` variables and returns one")?))
        }
        [Operand::Name(function), ..] | [_, Operand::Name(function), ..] => {
            Ok(Op::Trap(format!("it calls `{function}`, and the simulator follows no call but `vprintf`")))
        }
        _ => Err("it cannot call through a pointer".into()),
    }
}

pub fn exchange(reader: &mut Reader<'_>) -> Decoded<Exchange> {
    if reader.name == "activemask" {
        reader.int()?;
        return Ok(Exchange::ActiveMask { result: reader.result()?[0] });
    }
    if !reader.has("sync") {
        return Err("it needs `.sync`".into());
    }
    let results = reader.two_results()?;
    let exchange = match reader.name {
        "shfl" => {
            use ShuffleMode::{Butterfly, Down, Index, Up};
            let mode = reader.choice(&[("up", Up), ("down", Down), ("bfly", Butterfly), ("idx", Index)]);
            reader.int()?;
            let (value, lane, clamp) = (reader.word()?, reader.word()?, reader.word()?);
            Exchange::Shuffle { mode: mode.ok_or(UNKNOWN)?, value, lane, clamp, results }
        }
        "vote" => {
            let polls =
                [("all", Poll::All), ("any", Poll::Any), ("uni", Poll::Uniform), ("ballot", Poll::Ballot)];
            let poll = reader.choice(&polls).ok_or(UNKNOWN)?;
            reader.int()?;
            Exchange::Vote { poll, predicate: reader.predicate()?, result: results[0] }
        }
        "redux" => {
            Exchange::Reduce { combine: combiner(reader)?.0, value: reader.word()?, result: results[0] }
        }
        _ => Exchange::Elect { results },
    };
    reader.members = Members::Named(reader.word()?);
    Ok(exchange)
}

pub fn barrier(reader: &mut Reader<'_>) -> Decoded<Op> {
    if reader.has("warp") && reader.has("sync") {
        return Ok(Op::WarpSync(reader.word()?));
    }
    reader.members = Members::Live;
    reader.ignore(&["aligned", "cta"]);
    if reader.has("cluster") {
        reader.ignore_ordering();
        let arrive = reader.choice(&[("arrive", true), ("wait", false)]).ok_or(UNKNOWN)?;
        return Ok(if arrive { Op::ClusterArrive } else { Op::ClusterWait });
    }
    let action = reader.one_of(&["sync", "arrive", "red"]).ok_or(UNKNOWN)?;
    let mut reduction = None;
    if action == "red" {
        let poll = reader.choice(&[("and", Poll::All), ("or", Poll::Any), ("popc", Poll::Count)]);
        reader.int()?;
        let predicate = reader.last_operand()?;
        reduction = Some((poll.ok_or(UNKNOWN)?, reader.predicate_of(predicate)?, reader.result()?[0]));
    }
    Ok(Op::Barrier(Barrier {
        id: reader.word()?,
        threads: reader.optional_word()?,
        wait: action != "arrive",
        reduction,
    }))
}

pub fn fence(reader: &mut Reader<'_>) -> Decoded<Op> {
    let (ordering, only_mbarriers) = (reader.ordering(), reader.has("mbarrier_init"));
    if !reader.has("proxy") {
        return Ok(if ordering.releases && !only_mbarriers { Op::Fence } else { Op::Nothing });
    }
    if !reader.has("async") {
        return Err("the only proxy it knows is `.async`".into());
    }
    reader.ignore(&["shared::cta", "shared::cluster"]);
    Ok(if reader.has("global") { Op::Nothing } else { Op::ProxyFence })
}

pub fn set_registers(reader: &mut Reader<'_>) -> Decoded<Op> {
    reader.ignore(&["inc", "dec", "sync", "aligned", "u32"]);
    reader.members = Members::Whole;
    match reader.immediate()? {
        count @ 24..=256 if count % 8 == 0 => Ok(Op::SetRegisters(count)),
        _ => Err("the count must be a multiple of 8 from 24 to 256".into()),
    }
}
