//! Faults planted in calls that overlap each other, all on views of one arena, are each caught. The same calls
//! unedited are not, though the GEMM reads its weights early whenever the launch ahead does not write them.

use anyhow::{Result, bail, ensure};
use ferrofuse::{
    Buffer, Device, DualGemm, NormWeights, Operation, RmsNorm, SimulatorOptions, Stream, bf16, testing,
};
use ferrofuse_sim::Fault;
use ferrofuse_tests::{Outcome, Random, Suite, name, same};

const WAIT: &str = "griddepcontrol.wait;";
const NO_WAIT: &str = "nanosleep.u32 0;";
const TRIGGER_FIRST: &str = "griddepcontrol.launch_dependents; griddepcontrol.wait;";

/// The GEMM's N and K.
const N: usize = 32;
const K: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    /// A norm whose output is the GEMM's weights.
    WriteWeights,
    /// A norm whose output is the GEMM's input.
    WriteInput,
    /// A norm whose output nothing reads.
    Unrelated,
    Gemm,
}

/// Calls in order, of which one has `text` in place of each `griddepcontrol.wait`.
#[derive(Clone, Copy)]
struct Chain {
    calls: &'static [Call],
    edited: Call,
    text: &'static str,
}

pub fn register(suite: &mut Suite) {
    use Call::{Gemm, Unrelated, WriteInput, WriteWeights};
    const AHEAD: &str = "overlaps the launch ahead";
    let faults: [(_, &[Call], _, _, _); 5] = [
        ("input_read_before_the_wait", &[WriteInput, Gemm], Gemm, NO_WAIT, AHEAD),
        ("weights_read_before_the_wait", &[WriteWeights, Gemm], Gemm, NO_WAIT, AHEAD),
        ("weights_written_under_a_read", &[Gemm, WriteWeights], WriteWeights, NO_WAIT, AHEAD),
        ("trigger_before_the_wait", &[WriteWeights, Unrelated, Gemm], Unrelated, TRIGGER_FIRST, "triggers"),
        ("launch_between_never_waits", &[WriteInput, Unrelated, Gemm], Unrelated, NO_WAIT, "never executes"),
    ];
    for (name, calls, edited, text, reason) in faults {
        let chain = Chain { calls, edited, text };
        suite.once(&format!("{}::{name}", name!(caught)), move || chain.is_caught(reason));
    }
}

impl Chain {
    fn is_caught(self, reason: &str) -> Outcome {
        let in_order = self.run(false)?;
        same("the arena", &Self { text: WAIT, ..self }.run(true)?, &in_order)?;
        let Err(error) = self.run(true) else { bail!("the simulator found no race") };
        match error.downcast_ref().and_then(testing::simulator_error) {
            Some(ferrofuse_sim::Error::Fault(report)) => {
                let names_both = report.related.len() == 1;
                ensure!(
                    report.fault == Fault::Race && report.message.contains(reason) && names_both,
                    "{report}"
                );
                Ok(())
            }
            _ => Err(error.context("the simulator found no fault")),
        }
    }

    /// The arena's bits after the calls.
    fn run(self, overlapping: bool) -> Result<Vec<u16>> {
        let stream = Device::simulator(SimulatorOptions::new()).stream()?;
        stream.set_overlapping(overlapping);
        let rows = 4 * N + 4;
        let data: Vec<_> = Random::new(0).normals(rows * K).into_iter().map(bf16::from_f32).collect();
        let mut arena = Buffer::from_slice(&stream, &data, &[rows, K])?;
        for &call in self.calls {
            let (source, rest) = arena.view_mut().split_at(0, 2 * N + 1)?;
            let (weights, rest) = rest.split_at(0, 2 * N)?;
            let (input, rest) = rest.split_at(0, 1)?;
            let (unrelated, output) = rest.split_at(0, 1)?;
            let text = if call == self.edited { self.text } else { WAIT };
            let normalized = match call {
                Call::WriteWeights => weights,
                Call::WriteInput => input,
                Call::Unrelated => unrelated,
                Call::Gemm => {
                    let (gate, up) = (weights.as_view().slice(0, ..N)?, weights.as_view().slice(0, N..)?);
                    run_edited(
                        &stream,
                        DualGemm::new(input.as_view(), gate, up, output.slice(1, ..N)?),
                        text,
                    )?;
                    continue;
                }
            };
            let x = source.as_view().slice(0, ..normalized.shape()[0])?;
            let norm = NormWeights::new(source.as_view().index(0, 2 * N)?, 1e-5);
            run_edited(&stream, RmsNorm::new(x, norm, normalized), text)?;
        }
        Ok(arena.to_vec(&stream)?.into_iter().map(bf16::to_bits).collect())
    }
}

fn run_edited(stream: &Stream, mut call: impl Operation, text: &str) -> Outcome {
    for kernel in call.plan(stream.device())?.kernels() {
        testing::replace_ptx(stream.device(), kernel, &kernel.ptx().replace(WAIT, text))?;
    }
    Ok(call.run(stream)?)
}
