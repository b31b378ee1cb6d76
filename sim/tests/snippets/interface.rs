//! Memory, and what is refused before anything runs.

use std::sync::{Arc, Mutex};

use ferrofuse_sim::{Chip, Error, Launch, Module, Options, ProgressCallback, Swizzle, TensorMap};

use crate::{Run, kernel};

#[test]
fn what_is_not_understood_is_named() {
    for (body, named) in [
        ("tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%t}];", "`tex.1d.v4.s32.s32`"),
        ("add.rz.f32 %r0, %r1, %r2;", "`.rz`"),
        ("mov.u32 %r0, %clock;", "`%clock`"),
        ("add.u32 %r0, %r1;", "too few operands"),
        ("bra nowhere;", "unknown label"),
    ] {
        let error = Module::parse(&kernel(body)).unwrap_err();
        assert!(matches!(error, Error::Ptx { line: 9, .. }) && error.to_string().contains(named), "{error}");
    }
}

#[test]
fn truncated_ptx_is_an_error() {
    let text =
        kernel("{ .reg .pred p; again: @!p bra again; } /* é */ ld.shared.v2.u32 {%r0, %r1}, [%s+-8];");
    assert!(Module::parse(&text).is_ok());
    assert!(text.char_indices().all(|(end, _)| Module::parse(&text[..end]).is_err()));
}

#[test]
fn large_allocations_are_lazy_and_bounded() -> Result<(), Error> {
    let chip = Chip::new(Options::default());
    let start = chip.allocate(64 << 30)?;
    chip.fill(start + 1, (64 << 30) - 1, 7)?;
    chip.write(start + (40 << 30) - 1, &[1, 2])?;
    let (mut first, mut middle) = ([0; 2], [0; 4]);
    chip.read(start, &mut first)?;
    chip.read(start + (40 << 30) - 2, &mut middle)?;
    assert_eq!((first, middle), ([0xff, 7], [7, 1, 2, 7]));
    assert!(matches!(chip.allocate(64 << 30), Err(Error::OutOfMemory { .. })));
    assert!(chip.write(start + (64 << 30) - 1, &[0, 0]).is_err());
    chip.free(start)?;
    assert!(chip.read(start, &mut first).is_err() && chip.free(start).is_err());
    assert_eq!(chip.allocated_bytes(), 0);
    Ok(())
}

#[test]
fn launches_are_refused_as_by_the_driver() -> Result<(), Error> {
    let (module, good) = (Module::parse(&kernel(""))?, Launch::new([3, 1, 1], [32, 1, 1], &[0; 8]));
    let chip = Chip::new(Options::default());
    chip.launch(&module, &good)?;
    let changes: [fn(&mut Launch<'_>); 6] = [
        |launch| launch.grid[0] = 0,
        |launch| launch.grid[1] = 65_536,
        |launch| launch.block[1] = 33,
        |launch| launch.cluster = 2,
        |launch| launch.shared_bytes = 228 * 1024,
        |launch| launch.parameters = &[0; 4],
    ];
    for change in changes {
        let mut launch = good;
        change(&mut launch);
        assert!(matches!(chip.launch(&module, &launch), Err(Error::Invalid(_))), "{launch:?}");
    }
    let mut newer = Options::default();
    newer.compute_capability = (10, 0);
    assert!(Chip::new(newer).launch(&module, &good).unwrap_err().to_string().contains("sm_90a"));
    Ok(())
}

#[test]
fn tensor_maps_are_refused_as_by_the_driver() {
    let is_valid = |address, dims: [u64; 2], stride, sides: [u32; 2]| {
        TensorMap::tiled(address, 2, &dims, &[stride], &sides, Swizzle::Bytes128).encode().is_ok()
    };
    assert!(is_valid(256, [100, 3], 208, [64, 256]));
    assert!(!is_valid(264, [100, 3], 208, [64, 256]));
    assert!(!is_valid(256, [100, 0], 208, [64, 256]));
    assert!(!is_valid(256, [100, 3], 200, [64, 256]));
    assert!(!is_valid(256, [100, 3], 208, [72, 256]));
    assert!(!is_valid(256, [100, 3], 208, [60, 256]));
    assert!(!is_valid(256, [100, 3], 208, [64, 257]));
}

#[test]
fn progress_ends_with_every_block_done() -> Result<(), Error> {
    let (last, mut run) = (Arc::new(Mutex::new((0, 0))), Run { cluster: 4, ..Run::of(32) });
    let seen = last.clone();
    run.options.progress =
        Some(ProgressCallback::new(move |now| *seen.lock().unwrap() = (now.blocks_done, now.blocks)));
    run.launch("")?;
    assert_eq!(*last.lock().unwrap(), (4, 4));
    Ok(())
}
