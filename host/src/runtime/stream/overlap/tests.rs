//! What a call is told about the launch ahead, after each kind of work.

use crate::runtime::memory::Arguments;
use crate::{Buffer, Dequantize, Device, Nvfp4, Result, SimulatorOptions, Stream, View, ViewMut};

const SERIAL: [bool; 2] = [false, false];
const WAITS_FIRST: [bool; 2] = [true, false];
const READS_EARLY: [bool; 2] = [true, true];

/// An overlapping stream, and what a small kernel on it reads.
struct Bench {
    stream: Stream,
    bytes: Buffer<u8>,
}

impl Bench {
    fn on(stream: Stream) -> Result<Self> {
        stream.set_overlapping(true);
        Ok(Self { bytes: Buffer::from_slice(&stream, &[0; 8], &[8])?, stream })
    }

    fn new() -> Result<Self> {
        Self::on(Device::simulator(SimulatorOptions::new()).stream()?)
    }

    fn buffer(&self) -> Result<Buffer<f32>> {
        Buffer::from_slice(&self.stream, &[0.0; 16], &[16])
    }

    fn write_on<'a>(&'a self, stream: &Stream, out: impl Into<ViewMut<'a, f32>>) -> Result<()> {
        Dequantize::new(Nvfp4::new(&self.bytes, self.bytes.view().slice(0, ..1)?), out).run(stream)
    }

    /// Queues a kernel that writes `out`.
    fn write<'a>(&'a self, out: impl Into<ViewMut<'a, f32>>) -> Result<()> {
        self.write_on(&self.stream, out)
    }

    /// Whether a call that reads `input` would overlap, and whether it could read `input` early.
    fn ask(&self, input: View<'_, f32>) -> Result<[bool; 2]> {
        let mut answer = None;
        self.stream.enqueue_call(&Arguments::of(&[input.region.input("input")]), |launcher| {
            answer =
                Some([launcher.may_read_early(&[]), launcher.may_read_early(&[input.region.addresses()])]);
            Ok(())
        })?;
        Ok(answer.expect("the call was queued"))
    }
}

#[test]
fn only_what_the_launch_ahead_leaves_alone_is_read_early() -> Result<()> {
    let bench = Bench::new()?;
    let mut arena = Buffer::<f32>::zeros(&bench.stream, &[32])?;
    for (range, expected) in [(0..16, WAITS_FIRST), (15..32, WAITS_FIRST), (16..32, READS_EARLY)] {
        bench.write(arena.view_mut().slice(0, ..16)?)?;
        assert_eq!(bench.ask(arena.view().slice(0, range)?)?, expected);
    }
    // A call that launched nothing leaves no tail.
    assert_eq!(bench.ask(arena.view())?, SERIAL);

    let weights = bench.buffer()?;
    bench.write(arena.view_mut().slice(0, ..16)?)?;
    // SAFETY: the buffer outlives the view, and nothing reads through it.
    assert_eq!(bench.ask(unsafe { View::from_raw(weights.view().address(), &[16], &[1]) }?)?, WAITS_FIRST);
    Ok(())
}

#[test]
fn other_work_between_two_calls_keeps_them_apart() -> Result<()> {
    let bench = Bench::new()?;
    let (stream, weights, mut out) = (&bench.stream, bench.buffer()?, bench.buffer()?);
    let event = stream.record()?;
    // SAFETY: one thread, and no raw views.
    let graph = unsafe { stream.capture(|| bench.write(&mut out)) }?;
    // SAFETY: the handle's stream outlives this one.
    let twin = unsafe { Stream::from_raw(stream.device(), stream.as_raw()) };
    type Work<'a> = &'a dyn Fn(&mut Buffer<f32>) -> Result<()>;
    let between: [Work<'_>; 8] = [
        &|out| out.view_mut().fill(stream, 1.0),
        &|out| out.view_mut().copy_within(stream, 0, ..1, 1),
        &|_| stream.record().map(drop),
        &|_| stream.wait(&event),
        // SAFETY: one thread, and no raw views.
        &|_| unsafe { graph.replay(stream) },
        // SAFETY: as above.
        &|out| unsafe { stream.capture(|| bench.write(out)) }.map(drop),
        &|_| bench.write_on(&twin, &mut Buffer::uninit(stream.device(), &[16])?),
        &|_| {
            stream.set_overlapping(true);
            Ok(())
        },
    ];
    for (index, work) in between.iter().enumerate() {
        bench.write(&mut out)?;
        assert_eq!(bench.ask(weights.view())?, READS_EARLY);
        bench.write(&mut out)?;
        work(&mut out)?;
        assert_eq!(bench.ask(weights.view())?, SERIAL, "after work {index}");
    }
    Ok(())
}

#[test]
fn a_call_that_waits_for_another_stream_overlaps_nothing() -> Result<()> {
    let bench = Bench::new()?;
    let (other, mut weights, mut out) = (bench.stream.device().stream()?, bench.buffer()?, bench.buffer()?);
    bench.write_on(&other, &mut weights)?;
    for expected in [SERIAL, READS_EARLY] {
        bench.write(&mut out)?;
        assert_eq!(bench.ask(weights.view())?, expected);
    }
    Ok(())
}

#[test]
fn a_graph_overlaps_within_itself_alone() -> Result<()> {
    let bench = Bench::new()?;
    let (stream, weights, mut out) = (&bench.stream, bench.buffer()?, bench.buffer()?);
    bench.write(&mut out)?;
    let work = || {
        assert_eq!(bench.ask(weights.view())?, SERIAL);
        bench.write(&mut out)?;
        assert_eq!(bench.ask(weights.view())?, READS_EARLY);
        Result::<()>::Ok(())
    };
    // SAFETY: one thread, and no raw views.
    drop(unsafe { stream.capture(work) }?);

    // Another library's capture begins and ends unseen.
    let (backend, raw) = (&stream.device().backend, stream.0.raw);
    backend.begin_capture(raw)?;
    bench.write(&mut out)?;
    backend.end_capture(raw)?;
    assert_eq!(bench.ask(weights.view())?, SERIAL);
    Ok(())
}

#[test]
fn nothing_overlaps_by_default_or_on_the_per_thread_stream() -> Result<()> {
    let device = Device::simulator(SimulatorOptions::new());
    // SAFETY: this is `CU_STREAM_PER_THREAD`, and nothing captures it.
    let per_thread = Bench::on(unsafe { Stream::from_raw(&device, std::ptr::without_provenance_mut(2)) })?;
    let default = Bench { stream: device.stream()?, ..Bench::on(device.stream()?)? };
    for bench in [per_thread, default] {
        let (weights, mut out) = (bench.buffer()?, bench.buffer()?);
        bench.write(&mut out)?;
        assert_eq!(bench.ask(weights.view())?, SERIAL);
    }
    Ok(())
}
