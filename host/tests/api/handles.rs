//! Buffers, copies, streams and graphs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ferrofuse::{
    Attention, Buffer, Device, DualGemm, Error, Event, Graph, Plan, Quantize, SimulatorOptions, Status,
    Stream, f16,
};

use crate::{Result, on_each_device};

#[test]
fn handles_cross_threads() {
    fn shared<T: Send + Sync>() {}
    shared::<(Device, Stream, Event, Graph, Status, Plan, Error, Buffer<f16>, DualGemm<'_>, Attention<'_>)>();
}

#[test]
fn a_missing_gpu_is_a_typed_error() {
    let error = Device::cuda(usize::MAX).unwrap_err();
    let is_expected = match error {
        Error::BuiltWithoutCuda => !cfg!(any(feature = "cuda", feature = "dynamic-loading")),
        Error::NoDriver { .. } => cfg!(feature = "dynamic-loading"),
        Error::StubDriver | Error::DriverTooOld { .. } | Error::NoDevice { .. } => {
            cfg!(any(feature = "cuda", feature = "dynamic-loading"))
        }
        _ => false,
    };
    assert!(is_expected && !error.is_bad_input(), "{error}");
}

#[test]
fn copies_and_fills_follow_strides() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let numbers = Buffer::from_slice(stream, &Vec::from_iter(0..12), &[3, 4])?;
        assert_eq!(numbers.view().permute(&[1, 0])?.slice(0, 2..)?.to_vec(stream)?, [2, 6, 10, 3, 7, 11]);
        assert_eq!(numbers.view().strided(5, &[2, 2], &[0, 1])?.to_vec(stream)?, [5, 6, 5, 6]);
        assert_eq!(numbers.view().slice(1, 4..)?.to_vec(stream)?, []);

        let mut target = Buffer::zeros(stream, &[2, 3])?;
        target.view_mut().slice(1, 1..)?.copy_from(stream, numbers.view().slice(0, 1..)?.slice(1, ..2)?)?;
        target.view_mut().index(1, 0)?.fill(stream, -2)?;
        assert_eq!(target.to_vec(stream)?, [-2, 4, 5, -2, 8, 9]);

        let mut halves = Buffer::zeros(stream, &[3])?;
        halves.view_mut().slice(0, 1..)?.fill(stream, f16::PI)?;
        assert_eq!(halves.to_vec(stream)?, [f16::ZERO, f16::PI, f16::PI]);
        Ok(())
    })
}

#[test]
fn running_out_of_memory_leaves_the_device_usable() -> Result {
    on_each_device(|device| {
        let too_much = 2 * device.memory()?.total;
        let error = Buffer::<u8>::uninit(device, &[too_much]).unwrap_err();
        assert!(
            matches!(error, Error::OutOfMemory { bytes: Some(bytes), .. } if bytes == too_much),
            "{error}"
        );
        let stream = device.stream()?;
        assert_eq!(Buffer::from_slice(&stream, &[7], &[])?.to_vec(&stream)?, [7]);
        Ok(())
    })
}

#[test]
fn a_buffer_orders_itself_across_every_kind_of_stream() -> Result {
    on_each_device(|device| {
        let len = if device.is_simulator() { 16 } else { 1 << 26 };
        // SAFETY: these are the default streams: null, legacy and per-thread. Nothing captures them.
        let defaults = [0, 1, 2].map(|handle| unsafe { Stream::from_raw(device, handle as *mut _) });
        let mut buffer = Buffer::<i32>::uninit(device, &[len])?;
        for (value, writer) in (1..).zip(defaults.into_iter().chain([device.stream()?])) {
            std::thread::scope(|scope| {
                // The writer's thread and its stream are both gone by the time of the read.
                let mut view = buffer.view_mut();
                let write = move || (0..8).try_for_each(|left| view.fill(&writer, value * (left + 1)));
                scope.spawn(write).join().unwrap()
            })?;
            assert_eq!(buffer.view().slice(0, len - 1..)?.to_vec(&device.stream()?)?, [8 * value]);
        }
        Ok(())
    })
}

#[test]
fn events_time_work_in_order() -> Result {
    on_each_device(|device| {
        let (first, second) = (device.stream()?, device.stream()?);
        let start = first.record()?;
        let _zeros = Buffer::<u8>::zeros(&first, &[1 << 24])?;
        second.wait(&first.record()?)?;
        let end = second.record()?;
        assert!(!end.elapsed_since(&start)?.is_zero());
        assert!(start.elapsed_since(&end)?.is_zero());
        let foreign = Device::simulator(SimulatorOptions::new()).stream()?;
        assert!(foreign.wait(&end).unwrap_err().is_bad_input());
        Ok(())
    })
}

#[test]
fn a_capture_survives_calls_that_it_must_refuse() -> Result {
    on_each_device(|device| {
        let (stream, other) = (&device.stream()?, &device.stream()?);
        let mut buffer = Buffer::<i32>::zeros(stream, &[1])?;
        let work = || {
            buffer.view_mut().fill(stream, 5)?;
            let refusals = [
                stream.synchronize(),
                stream.record().map(drop),
                buffer.to_vec(stream).map(drop),
                buffer.copy_from_slice(stream, &[1]),
            ];
            assert!(
                refusals.iter().all(|result| matches!(result, Err(Error::Capture { .. }))),
                "{refusals:?}"
            );
            // Other streams go on, also with this stream's buffers.
            assert_eq!(buffer.to_vec(other)?, [0]);
            Result::Ok(())
        };
        // SAFETY: one thread, and no raw views.
        unsafe { stream.capture(work)?.replay(other) }?;
        assert_eq!(buffer.to_vec(stream)?, [5]);
        Ok(())
    })
}

#[test]
fn a_capture_that_fails_or_panics_leaves_the_stream_usable() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        // SAFETY: one thread, and no raw views.
        let capture = |work: &dyn Fn() -> Result| unsafe { stream.capture(work) };
        assert!(matches!(capture(&|| capture(&|| Ok(())).map(drop)), Err(Error::Capture { .. })));
        assert!(
            catch_unwind(AssertUnwindSafe(|| capture(&|| panic!("in the middle of a capture")))).is_err()
        );
        assert_eq!(Buffer::<i32>::zeros(stream, &[1])?.to_vec(stream)?, [0]);
        Ok(())
    })
}

#[test]
fn a_graph_keeps_its_buffers_until_it_is_dropped() -> Result {
    let device = Device::simulator(SimulatorOptions::new());
    let (stream, at_start) = (&device.stream()?, device.memory()?);
    // SAFETY: one thread, and no raw views.
    let graph = unsafe { stream.capture(|| Buffer::<u8>::zeros(stream, &[4096]).map(drop)) }?;
    assert!(device.memory()?.free < at_start.free);
    // SAFETY: as above.
    unsafe { graph.replay(stream) }?;
    drop(graph);
    assert_eq!(device.memory()?, at_start);
    Ok(())
}

/// A call holds its stream's workspace while the simulator runs, so its thread must not take up another call then.
#[test]
fn a_thread_pool_may_share_one_stream() -> Result {
    let stream = Device::simulator(SimulatorOptions::new()).stream()?;
    let x = Buffer::<f16>::zeros(&stream, &[1024, 64])?;
    let quantize = move || {
        let (mut values, mut scales) =
            (Buffer::zeros(&stream, &[1024, 32])?, Buffer::zeros(&stream, &[1024, 4])?);
        let mut global_scale = Buffer::zeros(&stream, &[1])?;
        Quantize::new(&x, &mut values, &mut scales, &mut global_scale).run(&stream)
    };
    let (quantize, (sender, receiver)) = (Arc::new(quantize), mpsc::channel());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    // They trickle in, so that some arrive while a thread waits for the CTAs that another is running.
    for _ in 0..100 {
        let (quantize, sender) = (quantize.clone(), sender.clone());
        pool.spawn(move || sender.send(quantize()).unwrap());
        std::thread::sleep(Duration::from_millis(4));
    }
    (0..100)
        .try_for_each(|_| receiver.recv_timeout(Duration::from_secs(10)).expect("the calls have deadlocked"))
}
