//! Tiled copies at the edge of a tensor, and MMAs.

use ferrofuse_sim::{Chip, Launch, Module, Options, Swizzle, TensorMap};

/// Seen on an H200: in rows of 76 halves, a box stored at column 64 also overwrites columns 76 to 79.
#[test]
fn a_store_fills_the_last_sixteen_bytes_of_a_row() {
    let chip = Chip::new(Options::default());
    let (map, tensor) = (chip.allocate(128).unwrap(), chip.allocate(256).unwrap());
    let row = TensorMap::tiled(tensor, 2, &[76], &[], &[32], Swizzle::None);
    chip.write(map, &row.encode().unwrap()).unwrap();
    chip.fill(tensor, 256, 0).unwrap();

    let body = "mad.lo.u32 %r1, %t, 4, %s; st.shared.u32 [%r1], -1; fence.proxy.async; bar.sync 0;
        setp.eq.u32 %p0, %t, 0; mov.u32 %r2, 64;
        @%p0 cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%buffer, {%r2}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    let parameters = map.to_le_bytes();
    let mut launch = Launch::new([1, 1, 1], [32, 1, 1], &parameters);
    launch.shared_bytes = 128;
    chip.launch(&Module::parse(&crate::kernel(body)).unwrap(), &launch).unwrap();

    let mut bytes = [0; 256];
    chip.read(tensor, &mut bytes).unwrap();
    let written: Vec<usize> = (0..128).filter(|column| bytes[2 * column] != 0).collect();
    assert_eq!(written, Vec::from_iter(64..80));
}

/// Each word of A holds 1, 2, 4 and 8. Each word of B's column `n` holds -1, 0.5, 2^-9 and `8 + n`.
#[test]
fn wgmma_multiplies_e4m3_byte_by_byte() {
    let body = "and.b32 %r1, %t, 31; shr.u32 %r1, %r1, 2; mad.lo.u32 %r1, %r1, 0x01000000, 0x500130b8;
        mad.lo.u32 %r2, %t, 4, %s; st.shared.u32 [%r2], %r1; fence.proxy.async; bar.sync 0;
        shr.u32 %r2, %s, 4; or.b32 %r2, %r2, 0x80000; mov.b64 %d0, {%r2, 16};
        mov.u32 %r4, 0x50484038; setp.ne.u32 %p0, %t, %t; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%r0, %r5, %r6, %r7}, {%r4, %r4, %r4, %r4}, %d0, %p0, 1, 1;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;";
    for (thread, bits) in crate::Run::of(128).results(body).into_iter().enumerate() {
        let column = (thread % 4 * 2) as f32;
        assert_eq!(f32::from_bits(bits), 8.0 * (4.0 / 512.0 + 8.0 * (8.0 + column)), "thread {thread}");
    }
}
