//! Split and cast views, copies within a buffer, pinned memory, owned NVFP4 weights and workspace bounds.

use std::sync::Barrier;

use ferrofuse::ArgumentKind::{Device as OtherDevice, Layout, Overlap, Shape};
use ferrofuse::reference::nvfp4;
use ferrofuse::{
    Attention, Buffer, Dequantize, Device, DualGemm, Error, Nvfp4Buffer, Operation, PinnedBuffer, Quantize,
    ScaleLayout, SimulatorOptions, View, ViewMut, bf16, f16,
};

use crate::refusals::refused;
use crate::{Result, on_each_device};

#[test]
fn split_views_hold_each_element_once() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let mut buffer = Buffer::<i32>::zeros(stream, &[2, 3])?;
        for mid in 0..=3 {
            let (mut left, mut right) = buffer.view_mut().split_at(1, mid)?;
            left.fill(stream, 1)?;
            right.fill(stream, 2)?;
            let row = Vec::from_iter((0..3).map(|column| if column < mid { 1 } else { 2 }));
            assert_eq!(buffer.to_vec(stream)?, row.repeat(2));
        }
        refused(buffer.view_mut().split_at(1, 4), "mid", Shape, "size 3");
        refused(buffer.view_mut().split_at(2, 0), "dim", Shape, "[2, 3]");
        // The halves of these would share elements.
        for strides in [[0, 1], [1, 1]] {
            refused(
                buffer.view_mut().strided(0, &[2, 3], &strides)?.split_at(0, 1),
                "self",
                Overlap,
                "share memory",
            );
        }
        Ok(())
    })
}

#[test]
fn one_arena_holds_every_argument_of_a_call() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let x = Vec::from_iter((0..64u8).map(|index| f32::from(index) - 20.0));
        let mut arena = Buffer::<u8>::uninit(device, &[4096])?;
        let (dense, rest) = arena.view_mut().split_at(0, 256)?;
        let (mut values, rest) = rest.split_at(0, 32)?;
        let (mut scales, rest) = rest.split_at(0, 4)?;
        let (global_scale, workspace) = rest.split_at(0, 4)?;
        let (mut dense, mut global_scale) = (dense.cast::<f32>()?, global_scale.cast::<f32>()?);

        dense.copy_from_slice(stream, &x)?;
        Quantize::new(dense.as_view(), values.reborrow(), scales.reborrow(), global_scale.reborrow())
            .run_with(stream, workspace)?;
        let expected = nvfp4::quantize(&x, None).unwrap();
        assert_eq!(values.as_view().to_vec(stream)?, expected.codes);
        assert_eq!(scales.as_view().to_vec(stream)?, expected.scales);
        assert_eq!(global_scale.as_view().to_vec(stream)?, [expected.global_scale]);
        Ok(())
    })
}

/// Each thread's work may be queued after the other's was admitted, and the buffer must still wait for both.
#[test]
fn the_halves_of_a_buffer_may_go_to_two_threads_and_streams() -> Result {
    on_each_device(|device| {
        let len = if device.is_simulator() { 16 } else { 1 << 24 };
        let (streams, reader) = ([device.stream()?, device.stream()?], &device.stream()?);
        let (mut buffer, start) = (Buffer::<i32>::zeros(reader, &[2, len])?, &Barrier::new(2));
        for round in 1..50 {
            let halves: [_; 2] = buffer.view_mut().split_at(0, 1)?.into();
            std::thread::scope(|scope| {
                for (mut half, stream) in halves.into_iter().zip(&streams) {
                    scope.spawn(move || {
                        start.wait();
                        half.fill(stream, round).unwrap();
                    });
                }
            });
            assert_eq!(buffer.view().index(1, len - 1)?.to_vec(reader)?, [round; 2]);
        }
        Ok(())
    })
}

#[test]
fn a_cast_keeps_every_byte_in_place() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let bytes = Buffer::from_slice(stream, &Vec::from_iter(0..24u8), &[2, 12])?;
        let words = bytes.view().slice(1, 4..)?.cast::<u32>()?;
        assert_eq!((words.shape(), words.strides()), (&[2, 2][..], &[3, 1][..]));
        assert_eq!(words.to_vec(stream)?, [0x0706_0504, 0x0b0a_0908, 0x1312_1110, 0x1716_1514]);
        assert_eq!(words.slice(1, ..1)?.cast::<u8>()?.to_vec(stream)?, [4, 5, 6, 7, 16, 17, 18, 19]);
        assert_eq!(words.index(1, 1)?.cast::<i32>()?.to_vec(stream)?, [0x0b0a_0908, 0x1716_1514]);
        assert_eq!(words.slice(1, ..0)?.cast::<f16>()?.shape(), [2, 0]);

        refused(bytes.view().slice(1, 2..6)?.cast::<f32>(), "self", Layout, "multiple of 4");
        refused(bytes.view().slice(1, ..6)?.cast::<f32>(), "self", Layout, "multiples of 4 bytes");
        refused(
            bytes.view().strided(0, &[2, 4], &[6, 1])?.cast::<f32>(),
            "self",
            Layout,
            "multiples of 4 bytes",
        );
        refused(words.index(1, 0)?.cast::<u8>(), "self", Layout, "last stride");
        refused(words.index(0, 0)?.index(0, 0)?.cast::<u8>(), "self", Layout, "a dimension");
        refused(View::<f32>::placeholder(&[1 << 55])?.cast::<u8>(), "self", Layout, "2^56");
        Ok(())
    })
}

#[test]
fn attention_takes_u32_indices_through_a_cast() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let q = Buffer::<f16>::zeros(stream, &[1, 1, 1, 8])?;
        let pages = Buffer::from_slice(
            stream,
            [1.0, 9.0, 3.0, 9.0].map(|x| [f16::from_f32(x); 8]).as_flattened(),
            &[2, 2, 1, 8],
        )?;
        let (table, lens) =
            (Buffer::from_slice(stream, &[1u32, 0], &[1, 2])?, Buffer::from_slice(stream, &[1u32], &[1])?);
        let mut out = Buffer::zeros(stream, q.shape())?;
        Attention::new(&q, &pages, &pages, &mut out)
            .page_table(table.view().cast()?)
            .kv_lens(lens.view().cast()?)
            .run(stream)?;
        assert_eq!(out.to_vec(stream)?, [f16::from_f32(3.0); 8]);
        Ok(())
    })
}

#[test]
fn a_page_is_copied_within_its_cache() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        // Two layers of three pages.
        let mut cache = Buffer::from_slice(stream, &Vec::from_iter(0..12), &[2, 3, 2])?;
        let mut view = cache.view_mut();
        view.copy_within(stream, 1, ..1, 2)?;
        view.copy_within(stream, 1, 1..1, 3)?;
        refused(view.copy_within(stream, 1, ..2, 1), "destination", Overlap, "0..2");
        refused(view.copy_within(stream, 1, ..1, 3), "destination", Shape, "0..3");
        refused(view.copy_within(stream, 1, ..1, usize::MAX), "destination", Shape, "0..3");
        refused(view.copy_within(stream, 1, 3..4, 0), "source", Shape, "0..3");
        refused(
            view.strided(0, &[2, 2], &[1, 1])?.copy_within(stream, 0, ..1, 1),
            "self",
            Overlap,
            "share memory",
        );
        assert_eq!(cache.to_vec(stream)?, [0, 1, 2, 3, 0, 1, 6, 7, 8, 9, 6, 7]);
        Ok(())
    })
}

#[test]
fn pinned_copies_follow_strides_and_offsets() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let (mut host, mut table) = (PinnedBuffer::<i32>::zeros(device, 7)?, Buffer::zeros(stream, &[2, 3])?);
        assert_eq!((host.len(), host.as_slice()?), (7, &[0; 7][..]));
        host.as_mut_slice()?.copy_from_slice(&[1, 2, 3, 4, 5, 6, 7]);
        table.view_mut().slice(1, 1..)?.copy_from_pinned(stream, &host, 3)?;
        table.view().permute(&[1, 0])?.copy_to_pinned(stream, &mut host, 1)?;
        assert_eq!(host.as_slice()?, [1, 0, 0, 4, 6, 5, 7]);
        assert!(host.is_ready());

        refused(table.view_mut().copy_from_pinned(stream, &host, 2), "source", Shape, "6 from offset 2");
        refused(table.view().copy_to_pinned(stream, &mut host, usize::MAX), "destination", Shape, "has 7");
        let foreign = PinnedBuffer::zeros(&Device::simulator(SimulatorOptions::new()), 6)?;
        refused(
            table.view_mut().copy_from_pinned(stream, &foreign, 0),
            "source",
            OtherDevice,
            "another device",
        );
        assert!(PinnedBuffer::<f32>::zeros(device, 0)?.as_slice()?.is_empty());
        Ok(())
    })
}

#[test]
fn the_host_waits_for_the_copies_that_it_would_race_with() -> Result {
    on_each_device(|device| {
        let len = if device.is_simulator() { 16 } else { 1 << 24 };
        let (first, second) = (&device.stream()?, &device.stream()?);
        let (mut up, mut down) =
            (PinnedBuffer::<u32>::zeros(device, len)?, PinnedBuffer::zeros(device, len)?);
        let (mut buffer, mut other) = (Buffer::uninit(device, &[len])?, Buffer::uninit(device, &[len])?);
        for value in 1..4 {
            up.as_mut_slice()?[len - 1] = value;
            buffer.view_mut().copy_from_pinned(first, &up, 0)?;
            up.as_mut_slice()?[len - 1] = 0;
            buffer.view().copy_to_pinned(second, &mut down, 0)?;
            // Only the pinned buffer orders this copy after the one above.
            other.view_mut().copy_from_pinned(first, &down, 0)?;
            assert_eq!(down.as_slice()?[len - 1], value);
            assert_eq!(other.view().slice(0, len - 1..)?.to_vec(first)?, [value]);
        }
        Ok(())
    })
}

#[test]
fn a_graph_copies_what_pinned_memory_holds_at_each_replay() -> Result {
    on_each_device(|device| {
        let (stream, other) = (&device.stream()?, &device.stream()?);
        let (mut up, mut down) = (PinnedBuffer::<u32>::zeros(device, 1)?, PinnedBuffer::zeros(device, 1)?);
        let mut token = Buffer::zeros(stream, &[1])?;
        let work = || {
            token.view_mut().copy_from_pinned(stream, &up, 0)?;
            token.view().copy_to_pinned(stream, &mut down, 0)
        };
        // SAFETY: one thread, and no raw views.
        let graph = unsafe { stream.capture(work) }?;
        for (value, stream) in [(5, stream), (6, other), (7, stream)] {
            up.as_mut_slice()?[0] = value;
            // SAFETY: as above, and no slice is borrowed.
            unsafe { graph.replay(stream) }?;
            assert_eq!(down.as_slice()?, [value]);
        }
        // The graph keeps the memory that it reads.
        down.as_mut_slice()?[0] = 0;
        drop(up);
        // SAFETY: as above.
        unsafe { graph.replay(stream) }?;
        assert_eq!(down.as_slice()?, [7]);
        Ok(())
    })
}

#[test]
fn too_much_pinned_memory_is_a_typed_error() {
    let error = PinnedBuffer::<f32>::zeros(&Device::simulator(SimulatorOptions::new()), 1 << 55).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { bytes: Some(bytes), .. } if bytes == 1 << 57), "{error}");
}

#[test]
fn an_owned_nvfp4_tensor_holds_what_the_reference_does() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let x = Vec::from_iter((0..64u8).map(|index| (f32::from(index) - 20.0) / 7.0));
        let nvfp4::Quantized { codes, scales, global_scale, .. } = nvfp4::quantize(&x, None).unwrap();
        let times = |factor| nvfp4::dequantize(&codes, &scales, factor).unwrap();
        let expanded = |tensor: Nvfp4Buffer| {
            let mut out = Buffer::<f32>::zeros(stream, &[2, 1, 32])?;
            Dequantize::new(tensor.view(), &mut out).run(stream)?;
            out.to_vec(stream)
        };
        let with_scales = |scales: &[u8], shape: &[usize]| {
            Ok::<_, Error>(Nvfp4Buffer::new(
                Buffer::from_slice(stream, &codes, &[2, 1, 16])?,
                Buffer::from_slice(stream, scales, shape)?,
            ))
        };
        let loaded = || with_scales(&scales, &[2, 1, 2]);
        let each = || Buffer::from_slice(stream, &[2.0, 0.5], &[2]);
        let halves = |first, second| [&times(first)[..32], &times(second)[32..]].concat();

        let dense = Buffer::from_slice(stream, &x, &[2, 1, 32])?;
        assert_eq!(expanded(Nvfp4Buffer::quantize(stream, &dense)?)?, times(global_scale));
        assert_eq!(expanded(loaded()?.multiplied_by(4.0))?, times(4.0));
        assert_eq!(expanded(loaded()?.divided_by(4.0))?, times(0.25));
        assert_eq!(expanded(loaded()?.multiplied_by_each(each()?))?, halves(2.0, 0.5));
        assert_eq!(expanded(loaded()?.divided_by_each(each()?))?, halves(0.5, 2.0));
        let blocked = nvfp4::scales_to_blocked(&scales, [2, 1, 32], 0).unwrap();
        assert_eq!(expanded(with_scales(&blocked, &[2, 512])?.layout(ScaleLayout::Blocked))?, times(1.0));
        refused(Nvfp4Buffer::quantize(stream, dense.view().slice(2, ..24)?), "x", Shape, "multiple of 16");
        Ok(())
    })
}

#[test]
fn the_largest_workspace_need_not_be_the_largest_problems() -> Result {
    let device = Device::simulator(SimulatorOptions::new().sm_count(132));
    let decode = |batch: usize| {
        let (q, kv) =
            (View::<bf16>::placeholder(&[batch, 1, 32, 128])?, View::placeholder(&[batch, 65_536, 1, 128])?);
        Ok(Attention::new(q, kv, kv, ViewMut::placeholder(q.shape())?))
    };
    let sizes = Vec::from_iter(
        (1..=132).map(|batch| decode(batch).unwrap().plan(&device).unwrap().workspace_bytes()),
    );
    let largest = device.largest_workspace(1..=132, decode)?;
    assert!(Some(&largest) == sizes.iter().max() && largest > sizes[131], "{largest} for {sizes:?}");
    assert_eq!(device.largest_workspace(0..0, decode)?, 0);
    refused(device.largest_workspace([1, 1 << 31], decode), "q", Shape, "2^31");
    Ok(())
}

#[test]
fn a_dyn_operation_runs_within_the_largest_workspace() -> Result {
    on_each_device(|device| {
        let stream = &device.stream()?;
        let (rows, n, k) = (1..=3, 8, 2048);
        let weights = Buffer::from_slice(stream, &vec![bf16::from_f32(1.0 / 64.0); n * k], &[n, k])?;
        let a = Buffer::from_slice(stream, &vec![bf16::ONE; 3 * k], &[3, k])?;
        let bytes = device.largest_workspace(rows.clone(), |m| {
            Ok(DualGemm::new(
                View::<bf16>::placeholder(&[m, k])?,
                &weights,
                &weights,
                ViewMut::<bf16>::placeholder(&[m, n])?,
            ))
        })?;
        let mut workspace = Buffer::uninit(device, &[bytes])?;
        for m in rows {
            let mut c = Buffer::<bf16>::zeros(stream, &[m, n])?;
            let call: &mut dyn Operation =
                &mut DualGemm::new(a.view().slice(0, ..m)?, &weights, &weights, &mut c);
            assert!(call.plan(device)?.workspace_bytes() <= bytes);
            call.run_with(stream, workspace.view_mut())?;
            assert_eq!(c.to_vec(stream)?, vec![bf16::from_f32(1024.0); m * n]); // silu(32) * 32
        }
        Ok(())
    })
}
