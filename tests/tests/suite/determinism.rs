//! The same call gives the same bits: repeated, replayed from a graph, and among many threads.

use std::thread;

use anyhow::{Context, Result, ensure};
use ferrofuse::{Buffer, Error};
use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::dual_gemm::{Epilogue, GemmCase, KINDS};
use ferrofuse_tests::merge::MergeCase;
use ferrofuse_tests::quantize::QuantizeCase;
use ferrofuse_tests::{Case, Loaded, Outcome, Suite, Target, check_all, name, register};
use itertools::iproduct;

pub fn register(suite: &mut Suite) {
    register!(suite.gpu_only: attention_1000_times, gemm_1000_times);
    suite.alone(&name!(soak), |target| target.require_gpu().and_then(|()| soak(target, 100_000)));
    suite.each_path(&name!(eight_threads), |target| threads(target, 2, 32).map(drop));
}

/// Captures the first case's call, and checks a replay on each case's inputs. All must have the same shapes.
pub fn replays<C: Case>(target: &Target, cases: &[C]) -> Outcome {
    let mut loaded = Loaded::new(&cases[0], target, &cases[0].inputs())?;
    // This loads the kernels, which a capture may not do.
    loaded.run()?;
    let stream = loaded.stream.clone();
    // SAFETY: the stream is this thread's alone.
    let graph = unsafe { stream.capture(|| loaded.launch()) }?;
    check_all(cases.iter().rev(), |case| {
        case.watched(target, || {
            let inputs = case.inputs();
            loaded.upload(&inputs)?;
            // SAFETY: the graph's buffers are this thread's alone, and there are no raw views.
            unsafe { graph.replay(&stream) }?;
            case.verify(&inputs, &loaded.finish()?).context("in a graph's replay")
        })
    })
}

/// A call that has been checked against its reference, and is ready to be repeated.
trait Repeatable: Send {
    fn launch(&mut self, bare: bool) -> Outcome;
    /// Waits, and fails unless the results have the bits of the first run.
    fn is_unchanged(&mut self) -> Outcome;
}

impl<C: Case> Repeatable for (Loaded<C>, C::Outputs) {
    fn launch(&mut self, bare: bool) -> Outcome {
        if bare { self.0.launch_bare() } else { self.0.launch() }
    }

    fn is_unchanged(&mut self) -> Outcome {
        C::same_bits(&self.0.finish()?, &self.1).with_context(|| format!("repeating {:?}", self.0.case))
    }
}

fn repeatable<C: Case>(stream: &ferrofuse::Stream, case: &C) -> Result<Box<dyn Repeatable>> {
    let inputs = case.inputs();
    let mut loaded = Loaded::on(stream.clone(), case, &inputs)?;
    let first = loaded.run().and_then(|first| case.verify(&inputs, &first).map(|()| first));
    Ok(Box::new((loaded, first.with_context(|| format!("{case:?}"))?)))
}

fn repeat_1000_times<C: Case>(target: &Target, cases: impl IntoIterator<Item = C>) -> Outcome {
    check_all(cases, |case| {
        case.watched(target, || {
            let mut call = repeatable(&target.stream()?, &case)?;
            // With the stream's own workspace: a repeat finds in it what the last one left.
            (0..1000).try_for_each(|_| call.launch(true).and_then(|()| call.is_unchanged()))
        })
    })
}

fn attention_1000_times(target: &Target) -> Outcome {
    let case = |lengths: &[(usize, usize)]| AttentionCase {
        heads: (4, 1),
        causal: true,
        ..AttentionCase::new(lengths)
    };
    let mixed = case(&[(1, 9000), (130, 700), (3, 40)]).with_keys(Keys::Paged(16));
    repeat_1000_times(target, [case(&[(300, 1000)]), case(&[(1, 20_000)]), mixed])
}

fn gemm_1000_times(target: &Target) -> Outcome {
    repeat_1000_times(
        target,
        iproduct!(KINDS, [[1, 128, 8192], [200, 264, 1024]], [Epilogue::Silu, Epilogue::LinearF32])
            .map(|(types, sizes, epilogue)| GemmCase::new(types, sizes).with_epilogue(epilogue).repeatable()),
    )
}

/// Eight threads, each with a stream, cycle through `kinds` random calls of each operation. Gives the free
/// memory after the first and the last quarter of the `launches`.
fn threads(target: &Target, kinds: u64, launches: usize) -> Result<[usize; 2]> {
    const THREADS: usize = 8;
    let work = target.scaled(30_000_000, 1_000_000);
    let prepare = |thread: u64| -> Result<Vec<Box<dyn Repeatable>>> {
        let stream = target.stream()?;
        let calls = (thread * kinds..(thread + 1) * kinds).map(|seed| match seed % 8 {
            0 | 2 | 5 => repeatable(&stream, &AttentionCase::draw(seed, work)),
            1 | 4 | 7 => repeatable(&stream, &GemmCase::draw(seed, work).repeatable()),
            3 => repeatable(&stream, &MergeCase::draw(seed)),
            _ => repeatable(&stream, &QuantizeCase::draw(seed, 4096)),
        });
        calls.collect()
    };
    let spin = |calls: &mut Vec<Box<dyn Repeatable>>, count: usize| -> Outcome {
        let kinds = calls.len();
        for launch in 0..count {
            calls[launch % kinds].launch((launch / kinds).is_multiple_of(2))?;
            if launch % 101 == 100 {
                calls[launch % kinds].is_unchanged()?;
            }
        }
        let refused = Buffer::<u8>::uninit(&target.device, &[1 << 39]);
        ensure!(matches!(refused, Err(Error::OutOfMemory { .. })), "allocating 512 GiB gave {refused:?}");
        calls.iter_mut().try_for_each(|call| call.is_unchanged())
    };
    let mut calls = in_threads((0..THREADS as u64).collect(), prepare)?;
    let mut free_after = |count: usize| -> Result<usize> {
        in_threads(calls.iter_mut().collect(), |calls| spin(calls, count))?;
        Ok(target.device.memory()?.free)
    };
    Ok([free_after(launches / THREADS / 4)?, free_after(launches / THREADS * 3 / 4)?])
}

fn in_threads<I: Send, O: Send>(items: Vec<I>, work: impl Fn(I) -> Result<O> + Sync) -> Result<Vec<O>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn soak(target: &Target, launches: usize) -> Outcome {
    let [early, late] = threads(target, 8, launches)?;
    ensure!(late >= early, "free device memory fell from {early} to {late} bytes");
    Ok(())
}
