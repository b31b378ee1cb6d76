//! Turns parsed statements into instructions that are quick to execute. An opcode, modifier or operand that
//! is not understood is an error here, before anything runs.

mod blackwell;
mod control;
mod convert;
mod float;
mod formula;
mod integer;
mod memory;
mod reader;
mod slots;
mod tensor;

use reader::{Decoded, Reader, Slots};

use crate::Error;
use crate::program::{Instruction, Members, Op, Program};
use crate::syntax::Source;

pub fn decode(source: Source<'_>) -> Result<Program, Error> {
    let mut slots = Slots::new(&source);
    let mut instructions = Vec::with_capacity(source.statements.len() + 1);
    for statement in &source.statements {
        let mut reader = Reader::new(statement, &mut slots);
        let decoded = operation(&mut reader).and_then(|op| reader.finish(op));
        instructions.push(decoded.map_err(|reason| Error::Ptx {
            line: statement.line,
            message: format!("the simulator cannot run `{}`: {reason}", statement.opcode),
        })?);
    }
    let mut origins: Vec<_> =
        source.statements.iter().map(|s| (s.line, s.opcode.to_owned(), s.locs)).collect();

    // A kernel may run off its end.
    instructions.push(Instruction { op: Op::Exit, guard: None, members: Members::Any });
    origins.push((origins.last().map_or(1, |last| last.0), "exit".into(), source.lines.count()));

    let (slots, presets) = slots.finish();
    Ok(Program { header: source.header, instructions, slots, presets, lines: source.lines, origins })
}

fn operation(reader: &mut Reader<'_>) -> Decoded<Op> {
    let name = reader.name;
    match name {
        "mov" => convert::mov(reader),
        "cvt" => convert::cvt(reader),
        "cvta" | "mapa" => convert::address(reader),
        "selp" => integer::select(reader),
        "setp" => formula::comparison(reader),
        "ld" | "ldu" | "st" => memory::transfer(reader),
        "atom" | "red" => memory::atomic(reader),
        "cp" => memory::copy(reader),
        "mbarrier" => memory::mbarrier(reader),
        "ldmatrix" | "stmatrix" => tensor::matrices(reader),
        "mma" if reader.has("m16n8k64") => blackwell::scaled_mma(reader),
        "mma" => tensor::mma(reader),
        "wgmma" => tensor::wgmma(reader),
        "tcgen05" => blackwell::tcgen05(reader),
        "bra" | "brx" | "ret" | "exit" | "trap" | "call" => control::flow(reader),
        "shfl" | "vote" | "redux" | "elect" | "activemask" => control::exchange(reader).map(Op::Exchange),
        "bar" | "barrier" => control::barrier(reader),
        "fence" | "membar" => control::fence(reader),
        "setmaxnreg" => control::set_registers(reader),
        "griddepcontrol" if reader.has("wait") => Ok(Op::AwaitLaunchAhead),
        "griddepcontrol" if reader.has("launch_dependents") => Ok(Op::TriggerDependents),
        "prefetch" | "prefetchu" | "nanosleep" => Ok(reader.hint()),
        "createpolicy" => memory::policy(reader),
        _ if reader.is_float() => float::arithmetic(reader),
        _ => integer::arithmetic(reader),
    }
}
