//! `cust`'s buffers and streams. They exist only on a GPU, and only with the `cuda` feature.

use ferrofuse_tests::{Suite, register};
#[cfg(feature = "cuda")]
use with_cust::{calls_are_ordered_on_its_stream, misfits_are_refused};

pub fn register(suite: &mut Suite) {
    register!(suite.gpu_only: calls_are_ordered_on_its_stream, misfits_are_refused);
}

#[cfg(not(feature = "cuda"))]
use {without_cust as calls_are_ordered_on_its_stream, without_cust as misfits_are_refused};

#[cfg(not(feature = "cuda"))]
fn without_cust(_: &ferrofuse_tests::Target) -> ferrofuse_tests::Outcome {
    Err(ferrofuse_tests::skip("it needs the `cuda` feature"))
}

#[cfg(feature = "cuda")]
mod with_cust {
    use std::sync::Arc;

    use anyhow::ensure;
    use cust::context::{Context, legacy};
    use cust::memory::DeviceBuffer;
    use cust::stream::StreamFlags;
    use ferrofuse::{ArgumentKind, Device, DualGemm, Error, SimulatorOptions, Stream, View, ViewMut, bf16};
    use ferrofuse_tests::{Outcome, Target, same};

    fn their_stream() -> anyhow::Result<Arc<cust::stream::Stream>> {
        Ok(Arc::new(cust::stream::Stream::new(StreamFlags::DEFAULT, None)?))
    }

    /// cust fills A, the library multiplies, and cust overwrites A, with no wait between them.
    pub fn calls_are_ordered_on_its_stream(target: &Target) -> Outcome {
        let _context = Context::new(cust::device::Device::get_device(0)?)?;
        let theirs = their_stream()?;
        let stream = Stream::from_cust(&target.device, theirs.clone())?;
        let (m, n, k) = (512, 1024, 64);
        let full = |value: f32, len| DeviceBuffer::from_slice(&vec![bf16::from_f32(value).to_bits(); len]);
        let (mut a, mut c) = (full(0.0, m * k)?, full(0.0, m * n)?);
        let (quarters, halves) = (full(0.25, n * k)?, full(0.5, 2 * n * k)?);
        let up = halves.index(n * k..);
        // SAFETY: all this work is on one stream, and the buffers outlive the wait for it.
        unsafe {
            a.set_16_async(bf16::ONE.to_bits(), &theirs)?;
            DualGemm::new(
                View::<bf16>::from_cust(&a, &[m, k])?,
                View::<bf16>::from_cust(&quarters, &[n, k])?,
                View::<bf16>::from_cust(&up, &[n, k])?,
                ViewMut::<bf16>::from_cust(&mut c, &[m, n])?,
            )
            .run(&stream)?;
            a.set_16_async(0, &theirs)?;
        }
        // The library's handle keeps the stream alive.
        drop(theirs);
        stream.synchronize()?;
        same("silu(16) * 32", &c.as_host_vec()?, &vec![bf16::from_f32(512.0).to_bits(); m * n])
    }

    pub fn misfits_are_refused(target: &Target) -> Outcome {
        let kind = |error: Option<Error>| match error {
            Some(Error::Argument { kind, .. }) => Some(kind),
            _ => None,
        };
        let gpu = cust::device::Device::get_device(0)?;
        let _context = Context::new(gpu)?;
        let bytes = DeviceBuffer::from_slice(&[0u8; 33])?;
        // SAFETY: no view is used.
        let view = |slice, len| unsafe { View::<bf16>::from_cust(&bytes.index(slice), &[len]).err() };
        ensure!(view(0..32, 16).is_none());
        ensure!(kind(view(0..32, 17)) == Some(ArgumentKind::Shape));
        ensure!(kind(view(1..33, 16)) == Some(ArgumentKind::Layout));

        let simulator = Device::simulator(SimulatorOptions::new());
        ensure!(kind(Stream::from_cust(&simulator, their_stream()?).err()) == Some(ArgumentKind::Device));
        let _other = legacy::Context::create_and_push(legacy::ContextFlags::SCHED_AUTO, gpu)?;
        ensure!(kind(Stream::from_cust(&target.device, their_stream()?).err()) == Some(ArgumentKind::Device));
        Ok(())
    }
}
